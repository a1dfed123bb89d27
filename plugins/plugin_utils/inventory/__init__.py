"""How hosts get their variables: from the user first, and otherwise from what the probe found."""
