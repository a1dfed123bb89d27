"""Python environments on a node."""
