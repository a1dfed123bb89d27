"""Prepare the bundled workloads on a node."""
