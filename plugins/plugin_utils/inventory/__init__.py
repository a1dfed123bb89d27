"""Build the inventory: probe the hosts, and set the variables that the user has not set."""
