"""Generate the smoke model's training text from a few sentence patterns. It is the same on every node."""

from __future__ import annotations

import random

PATTERNS = (
    "{When}, {who} {did} {what} {where}.",
    "{Who} {did} {what}, and {who} {rested}.",
    "The wind was {wind} and the sea was {sea}.",
    "{Who} {rested} while {who} {did} {what}.",
    "{When}, {boat} {moved} {where}.",
    "Has anyone seen {what}? {Who} left it {where}.",
)
WORDS = {
    "when": ("at dawn", "before noon", "by evening", "after the rain", "just past midnight", "on the next tide"),
    "who": ("the pilot", "the cook", "the old keeper", "a young sailor", "the quiet captain", "our navigator"),
    "did": ("mended", "painted", "carried", "weighed", "found", "examined", "borrowed"),
    "what": ("the anchor", "a torn sail", "the brass lantern", "a box of charts", "the long rope", "an empty barrel"),
    "where": ("near the lighthouse", "behind the market", "along the north pier", "under the bridge", "by the dunes"),
    "rested": ("made tea", "watched the gulls", "hummed a tune", "wrote a letter", "fell asleep"),
    "wind": ("gentle", "cold", "rising", "from the west", "hardly there"),
    "sea": ("calm", "grey", "rough", "full of stars", "smooth as glass"),
    "boat": ("the ferry", "a red trawler", "the mail boat", "a heavy barge"),
    "moved": ("drifted", "tied up", "turned about", "waited"),
}


class _Choices(dict[str, str]):
    """Pick new random words for each field of a pattern."""

    def __init__(self) -> None:
        self.random = random.Random(1)

    def __missing__(self, field: str) -> str:
        words = self.random.choice(WORDS[field.lower()])
        return words.capitalize() if field.istitle() else words


def corpus(lines: int = 4000) -> str:
    choices = _Choices()
    return "".join(choices.random.choice(PATTERNS).format_map(choices) + "\n" for __ in range(lines))
