"""From what the nodes say of a run to its record, its logs and its files."""
