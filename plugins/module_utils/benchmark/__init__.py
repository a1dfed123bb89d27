"""Running benchmarks on a node, and reading what their programs print."""
