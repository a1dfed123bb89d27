"""Provider for Elice Cloud Infrastructure."""
