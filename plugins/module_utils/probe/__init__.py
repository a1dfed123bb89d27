"""Collect read-only facts about a node's network, RDMA devices, GPUs and limits."""
