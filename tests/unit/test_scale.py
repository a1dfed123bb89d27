"""The supervisors' protocol and the copying of checkpoints, with 1,024 nodes."""

import asyncio
from collections import Counter

from ansible_collections.muster.cluster.plugins.module_utils.supervisor.replication import replicate
from support.swarm import swarm


def test_one_of_1024_nodes_fails_and_all_stop():
    found = swarm(1024)
    summary = found["summary"]
    assert (summary["state"], summary["cause"]["node"], found["all_agreed"]) == ("failed", "node-1023", True)
    assert Counter(summary["exit_codes"].values()) == {143: 1023, 1: 1}
    assert found["files"] < 1024 + 32


def test_node_0_uploads_a_checkpoint_about_ten_times_for_1024_nodes():
    uploads, received = Counter(), []

    class Peer:
        lost = None

        def __init__(self, number):
            self.registration = {"source": number}

        async def call(self, method, part, source):
            uploads[source] += 1
            await asyncio.sleep(0.001)
            received.append(self)

    peers = [Peer(number) for number in range(1024)]
    assert asyncio.run(replicate({"part": peers[:1]}, {"part": peers})) == []
    assert len(received) == len(set(received)) == 1023
    assert max(uploads.values()) <= 12
