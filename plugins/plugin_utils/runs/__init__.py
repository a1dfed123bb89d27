"""Follow runs from the controller, and store their records, logs and files."""
