"""Fixtures that tests share."""

import contextlib

import pytest
from hypothesis import settings
from lab import Lab, unavailable

from . import cache, missing

settings.register_profile("muster", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("muster")


def _new_lab(*args, **options):
    if reason := unavailable():
        missing(reason)
    return Lab(*args, **options)


@pytest.fixture
def make_lab():
    """A function that takes the arguments of Lab and returns a running lab, which lasts until the test ends."""
    with contextlib.ExitStack() as labs:
        yield lambda *args, **options: labs.enter_context(_new_lab(*args, **options))


@pytest.fixture(scope="module")
def lab():
    """Two hosts that the tests of one file share."""
    with _new_lab(hosts=2) as running:
        yield running


@pytest.fixture(scope="session")
def torch_env():
    """The path of a virtual environment with torch and numpy, which every host sees."""
    return cache.torch_env()


@pytest.fixture(scope="session")
def wheelhouse():
    """A function from requirements to a folder of their wheels, which every host sees."""
    return cache.wheelhouse
