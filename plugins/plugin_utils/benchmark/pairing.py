"""Who is tested with whom, and what the results then say of each node.

A pair is only as good as its worse end. So one good result clears both, and a bad one counts against a node only
where its partner has been cleared.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

Pair = tuple[str, str]
PairResult = tuple[Pair, bool]  # true where the pair did well
Standing = Literal["cleared", "accused", "undecided"]

# A node's tests run one after another, so this bounds the length of the second round.
MAX_RETESTS = 4


def first_round(nodes: Sequence[str]) -> list[Pair]:
    """Disjoint pairs. An odd node meets the first one afterwards."""
    pairs = list(zip(nodes[::2], nodes[1::2], strict=False))
    if pairs and len(nodes) % 2:
        pairs.append((nodes[-1], nodes[0]))
    if len(nodes) == 3:  # or a slow first node would be in both pairs, with no fast one to compare them with
        pairs.append((nodes[1], nodes[2]))
    return pairs


def second_round(results: Sequence[PairResult], nodes: Sequence[str]) -> list[Pair]:
    """Pairs each suspect among `nodes` with a cleared node, and one that it has not met where there is one."""
    known = standings(results)
    cleared = [node for node in nodes if known.get(node) == "cleared"]
    suspects = [node for node in nodes if known.get(node, "cleared") != "cleared"]
    met = {frozenset(pair) for pair, _ in results}
    load: Counter[str] = Counter()
    pairs = []
    for suspect in suspects[: len(cleared) * MAX_RETESTS]:
        free = (node for node in cleared if load[node] < MAX_RETESTS)
        partner = min(free, key=lambda node: (frozenset((node, suspect)) in met, load[node]))
        load[partner] += 1
        pairs.append((partner, suspect))
    rest = suspects[len(pairs) :]
    # Moved on by one place, they have new partners.
    return pairs + first_round(rest[1:] + rest[:1])


def standings(results: Sequence[PairResult]) -> dict[str, Standing]:
    cleared = {node for pair, good in results if good for node in pair}
    partners = defaultdict(set)
    for (one, other), _ in results:
        partners[one].add(other)
        partners[other].add(one)
    return {
        node: "cleared" if node in cleared else "accused" if others & cleared else "undecided"
        for node, others in partners.items()
    }
