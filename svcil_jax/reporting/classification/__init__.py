"""Reports of classifier runs."""
