"""Store files by their SHA-256, and sync folders with them."""
