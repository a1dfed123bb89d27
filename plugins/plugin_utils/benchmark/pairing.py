"""Pair nodes for tests, and work out from the pairs' results which nodes are faulty.

A pair is only as fast as its slower node. So one good result clears both nodes, and a bad result counts against a node
only if its partner has been cleared.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import Enum, auto

Pair = tuple[str, str]
PairResult = tuple[Pair, bool]  # true if the pair passed

# A node's tests run one after another, so this bounds the length of the second round.
MAX_RETESTS = 4


class PairingStatus(Enum):
    CLEARED = auto()  # it was in a pair that passed
    FAULTY = auto()  # it failed with a cleared partner
    UNDECIDED = auto()  # it failed, but so did all of its partners


def first_round(nodes: Sequence[str]) -> list[Pair]:
    """Disjoint pairs. With an odd number of nodes, the last one is then paired with the first."""
    pairs = list(zip(nodes[::2], nodes[1::2], strict=False))
    if pairs and len(nodes) % 2:
        pairs.append((nodes[-1], nodes[0]))
    if len(nodes) == 3:  # otherwise a slow first node would be in every pair, with no fast pair for comparison
        pairs.append((nodes[1], nodes[2]))
    return pairs


def second_round(results: Sequence[PairResult], nodes: Sequence[str]) -> list[Pair]:
    """Pair each suspect among `nodes` with a cleared node, preferably one that it has not been tested with."""
    status = classify(results)
    cleared = [node for node in nodes if status.get(node) is PairingStatus.CLEARED]
    suspects = [node for node in nodes if node in status and status[node] is not PairingStatus.CLEARED]
    tested = {frozenset(pair) for pair, __ in results}
    load: Counter[str] = Counter()
    pairs = []
    for suspect in suspects[: len(cleared) * MAX_RETESTS]:
        free = (node for node in cleared if load[node] < MAX_RETESTS)
        partner = min(free, key=lambda node: (frozenset((node, suspect)) in tested, load[node]))
        load[partner] += 1
        pairs.append((partner, suspect))
    rest = suspects[len(pairs) :]
    # Rotating the remaining suspects by one gives them new partners.
    return pairs + first_round(rest[1:] + rest[:1])


def classify(results: Sequence[PairResult]) -> dict[str, PairingStatus]:
    cleared = {node for pair, passed in results if passed for node in pair}
    partners = defaultdict(set)
    for (first, second), __ in results:
        partners[first].add(second)
        partners[second].add(first)

    def status(node: str) -> PairingStatus:
        if node in cleared:
            return PairingStatus.CLEARED
        return PairingStatus.FAULTY if partners[node] & cleared else PairingStatus.UNDECIDED

    return {node: status(node) for node in partners}
