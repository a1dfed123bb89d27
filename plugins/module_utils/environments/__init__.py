"""Build Python environments on a node."""
