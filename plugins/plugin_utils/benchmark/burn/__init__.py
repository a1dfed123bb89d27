"""The controller's side of the burn-in."""
