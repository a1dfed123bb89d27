"""Collect the extra facts for health checks. Launches and the inventory plugin do not import this package."""
