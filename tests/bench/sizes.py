"""Ten times the usual size: of the cluster, the source folder, the checkpoint and the output."""

import os
import statistics
import tracemalloc

from ansible_collections.muster.cluster.plugins.plugin_utils.reports.page import page
from ansible_collections.muster.cluster.plugins.plugin_utils.reports.report import Report
from lab import Lab
from support import eventually, health_data
from support.stage import Stage, peak_megabytes
from support.swarm import swarm

from .measure import Figure, paired, timed


def protocol(rounds):
    taken = paired(min(rounds, 3), small=lambda: swarm(100), large=lambda: swarm(1000))
    for key, what, unit in (("cpu", "CPU time", "s"), ("megabytes", "added memory", "MB"), ("files", "open files", "")):
        small, large = (statistics.median(each[key] for each in taken[size]) for size in ("small", "large"))
        detail = f"{large:.4g} {unit} against {small:.3g} {unit}"
        yield Figure(f"Node 0's {what} for a job of 1,000 nodes, against 100", large / small, "x", detail=detail)


def checks(_):
    def report(count):
        nodes = health_data.cluster(count)
        seconds = timed(lambda: page(Report.of("health", health_data.judged(nodes), None)))
        tracemalloc.start()
        page(Report.of("health", health_data.judged(nodes), None))
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        return seconds, peak

    report(10)
    for what, unit, small, large in zip(("time", "memory"), ("s", "MB"), report(100), report(1000), strict=True):
        detail = f"{large:.3g} {unit} against {small:.3g} {unit}"
        yield Figure(
            f"Ranks, checks and report for 1,000 nodes, against 100: {what}", large / small, "x", detail=detail
        )


def sync(rounds):
    with Lab(1) as lab:
        source = lab.dir / "source"
        for number in range(50_000):
            (source / str(number % 500)).mkdir(parents=True, exist_ok=True)
            (source / f"{number % 500}/{number}.py").write_text(f"number = {number}\n")
        job = {"launch_script": None, "launch_args": None, "launch_command": "true"}
        synced, bare = Stage(lab, **job, launch_src=source), Stage(lab, **job)
        taken = paired(
            min(rounds, 3),
            synced=lambda: timed(synced.train),
            bare=lambda: timed(bare.train),
            listed=lambda: timed(lambda: [os.lstat(path) for path in source.rglob("*")]),
        )
    synced, bare, listed = (statistics.median(taken[way]) for way in ("synced", "bare", "listed"))
    detail = f"{synced - bare:.2f} s against twice {listed:.2f} s"
    yield Figure(
        "Unchanged sync of 50,000 files, against listing both ends", (synced - bare) / (2 * listed), "x", detail=detail
    )


def memory(_):
    with Lab(2) as lab:
        stage = Stage(lab, launch_checkpoint_dir="out", launch_detach=True)
        stage.train()
        stage.started(2, attempt=1)
        stage.do(0, "save('small', 'x')")
        stage.wait_for_checkpoint(1)
        before = peak_megabytes(lab.hosts[0])
        flood = "for _ in range(500): os.write(1, b'step 1: loss 2.000 tokens/s 123456 grad norm 0.50\\n' * 20_000)"
        seconds = timed(lambda: stage.do(0, flood))
        detail = f"at {500 / seconds:.0f} MB/s, from {before:.0f} MB"
        yield Figure("Supervisor's peak after 500 MB of output", peak_megabytes(lab.hosts[0]), "MB", detail=detail)
        stage.do(0, "os.truncate(OUT / 'small', 10**10)")
        seconds = timed(
            lambda: eventually(lambda: stage.state(lab.hosts[0])["summary"]["checkpoint"] == 2, timeout=900)
        )
        peak = max(map(peak_megabytes, lab.hosts))
        yield Figure(
            "Supervisors' peak after a 10 GB checkpoint", peak, "MB", detail=f"kept and copied in {seconds:.0f} s"
        )
