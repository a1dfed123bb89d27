"""The exception that users see as a plain message."""


class MusterError(Exception):
    """An expected failure. The message names the cause and says what to do."""
