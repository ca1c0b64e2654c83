"""Model and run directories on disk."""
