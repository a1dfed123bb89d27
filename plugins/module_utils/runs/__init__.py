"""The state, logs and metrics of a node's runs, and the backends that start and stop them."""
