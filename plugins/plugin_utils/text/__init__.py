"""Format names, tables, sizes and durations."""
