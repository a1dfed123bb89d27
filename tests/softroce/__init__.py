"""Two emulated machines with Soft-RoCE, on which the real perftest runs."""
