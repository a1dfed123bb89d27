"""Provision and tear down cloud nodes."""
