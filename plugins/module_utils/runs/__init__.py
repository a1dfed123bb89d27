"""What a node keeps about its runs, and how it is read back."""
