"""Fixtures that tests share."""

from hypothesis import settings

settings.register_profile("muster", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("muster")
