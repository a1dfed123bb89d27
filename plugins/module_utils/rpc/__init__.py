"""Send authenticated JSON messages between nodes, for jobs and benchmarks alike."""
