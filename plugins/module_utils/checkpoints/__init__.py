"""Snapshots of a checkpoint folder, and their copies on other nodes."""
