"""Authenticated messages between nodes."""
