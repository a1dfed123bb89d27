"""Format names and tables."""
