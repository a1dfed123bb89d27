"""The one error that users see as a plain message."""


class MusterError(Exception):
    """Muster will not go on. The text names the cause and says what to do."""
