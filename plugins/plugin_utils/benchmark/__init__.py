"""Schedule benchmark tests and judge their results, on the controller."""
