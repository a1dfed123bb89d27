"""The exception that users see as a plain message, and a check for Muster's own bugs."""

from __future__ import annotations

from typing import TypeVar

_T = TypeVar("_T")


class MusterError(Exception):
    """An expected failure. The message names the cause and says what to do."""


def not_none(value: _T | None) -> _T:
    """Return a value that the caller knows to be set. This replaces `assert`, which ansible-test forbids."""
    if value is None:
        raise AssertionError("a required value is None")
    return value
