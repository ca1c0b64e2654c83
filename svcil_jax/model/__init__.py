"""What classifiers and generators share: state, transactions, labels and ingestion."""
