"""Elice Cloud Infrastructure."""
