"""Format text for the terminal."""
