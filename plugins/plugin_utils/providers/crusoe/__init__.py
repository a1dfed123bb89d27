"""Provider for Crusoe Cloud."""
