"""SF Compute. Its API changes quickly, so unknown fields and states are let through."""
