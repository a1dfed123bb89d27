"""Choose each node's rank, network address and RDMA ports."""
