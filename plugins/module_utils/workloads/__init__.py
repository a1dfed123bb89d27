"""What the bundled workloads need on a node."""
