"""Mask secrets in a stream of output, also where a read splits one."""

from __future__ import annotations

import re
from collections.abc import Iterable

MASK = b"********"


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        whole = {secret.encode(errors="surrogateescape") for secret in secrets}
        # A key of several lines is often printed a line at a time, each behind a prefix.
        lines = {line.strip() for secret in whole for line in secret.splitlines() if len(line.strip()) >= 8}
        self._secrets = sorted(filter(None, whole | lines), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._secrets)))
        self._held = b""

    def feed(self, piece: bytes) -> bytes:
        """Returns the masked text, and holds back an end that may be the start of a secret."""
        if not self._secrets:
            return piece
        data = self._held + piece
        cut = self._open_end(data)
        parts, position = [], 0
        for match in self._pattern.finditer(data):
            if match.start() >= cut:
                break
            parts += [data[position : match.start()], MASK]
            position = match.end()
        cut = max(cut, position)
        self._held = data[cut:]
        return b"".join([*parts, data[position:cut]])

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return self._pattern.sub(MASK, held) if held else b""

    def _open_end(self, data: bytes) -> int:
        cut = len(data)
        for secret in self._secrets:
            start = data.find(secret[:1], max(0, len(data) - len(secret) + 1))
            while 0 <= start < cut and not secret.startswith(data[start:]):
                start = data.find(secret[:1], start + 1)
            if 0 <= start < cut:
                cut = start
        return cut
