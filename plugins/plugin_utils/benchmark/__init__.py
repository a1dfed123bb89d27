"""Planning and judging benchmarks, on the controller."""
