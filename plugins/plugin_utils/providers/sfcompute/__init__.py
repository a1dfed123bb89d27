"""Provider for SF Compute. Its API changes often, so unknown fields and states are accepted."""
