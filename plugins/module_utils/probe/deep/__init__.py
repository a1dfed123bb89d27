"""What only health checks need. It is a package of its own so that launches and the inventory never carry it."""
