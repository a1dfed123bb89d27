"""Run benchmark tests on a node, and parse the output of their programs."""
