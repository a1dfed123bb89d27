"""Helpers that tests share."""

import os
import shutil
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"


def missing(reason):
    """Skip a test for something that is not installed. CI installs everything, so there it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(*programs):
    for program in programs:
        if not shutil.which(program, path=os.environ["PATH"] + ":/usr/sbin:/sbin"):
            missing(f"{program} is not installed")


def shared(relative):
    """A sample from outside the project, which lies beside the checkout or not at all."""
    if not (SHARED / relative).exists():
        pytest.skip(f"../shared/{relative} is absent")
    return SHARED / relative


def eventually(condition, what="the condition", timeout=90):
    """Wait for a true value and return it. The time-out only guards against a test that hangs."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value
