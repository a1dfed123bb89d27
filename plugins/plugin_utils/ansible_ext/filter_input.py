"""Validate the input of the filters that read logs."""

from collections.abc import Mapping, Sequence

from ansible.errors import AnsibleFilterError


def lines_of(log: object, filter_name: str) -> Sequence[str]:
    """One log, given as text or as a list of lines such as `stdout_lines`."""
    if isinstance(log, str):
        return [log]
    if isinstance(log, Sequence) and all(isinstance(line, str) for line in log):
        return log
    kind = "a mapping" if isinstance(log, Mapping) else "nothing" if log is None else repr(log)[:60]
    raise AnsibleFilterError(
        f"muster.cluster.{filter_name} reads the text of a log, but was given {kind}. "
        "Pass a result's stdout or stderr, or lookup('file', PATH)."
    )
