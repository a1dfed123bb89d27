"""Verdicts on nodes, as pure functions of their facts."""
