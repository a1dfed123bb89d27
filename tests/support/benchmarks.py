"""Run benchmark.yml in a lab and read its report, and give hosts stand-ins for programs that need hardware."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import ROOT, hardware, require

STANDINS = ROOT / "tests" / "standins"


@dataclass
class Benchmark:
    code: int
    output: str
    folder: Path

    @property
    def report(self):
        assert (self.folder / "report.json").exists(), self.output
        return json.loads((self.folder / "report.json").read_text())

    def findings(self, *verdicts):
        """The findings with these verdicts, as (node, check, detail)."""
        return [
            (node, finding["check"], finding["detail"])
            for node, node_report in self.report["nodes"].items()
            for finding in node_report["findings"]
            if finding["verdict"] in verdicts
        ]

    def log(self, node):
        assert (self.folder / "logs").exists(), self.output
        return (self.folder / "logs" / f"{node}.log").read_text()


def benchmark(lab, *args, playbook="benchmark", timeout=500, **variables):
    result = lab.playbook(playbook, variables, args, timeout=timeout)
    return Benchmark(result.returncode, result.stdout, lab.dir / "runs" / "benchmark")


def give_rails(host, adapters, **behaviour):
    """Install the stand-in perftest, with `behaviour` as its settings."""
    host.mount(hardware.write_sysfs(host.home / "sysfs", adapters), "/sys/class/infiniband")
    (host.home / "perftest.json").write_text(json.dumps({"options": [], **behaviour}))
    for name in ("ib_write_bw", "ib_write_lat"):
        host.install(name, (STANDINS / "perftest.py").read_text())


def build_variables(folder):
    """Variables with which the role builds a stand-in nccl-tests, against a stand-in NCCL and the real Open MPI."""
    require("git", "make", "g++", "mpirun")
    repo = shutil.copytree(STANDINS / "nccl-tests", folder / "repo")
    git = ["git", "-C", repo, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"], ["tag", "v1"]):
        subprocess.run([*git, *words], check=True)
    nccl = folder / "job env/lib/python3.11/site-packages/nvidia/nccl"
    for part in (nccl / "include", nccl / "lib", folder / "cuda/bin"):
        part.mkdir(parents=True)
    (nccl / "include/nccl.h").write_text("int standInVersion();\n")
    library = ["g++", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", "-xc++", "-", "-o", nccl / "lib/libnccl.so.2"]
    subprocess.run(library, input=b"int standInVersion() { return 4711; }", check=True)
    (folder / "cuda/bin/nvcc").touch(0o755)
    return {
        "launch_venv": folder / "job env",
        "nccl_tests_repo": repo,
        "nccl_tests_ref": "v1",
        "nccl_tests_arch": 90,
        "nccl_tests_cuda_home": folder / "cuda",
    }


def assert_nothing_is_left(lab):
    for host in lab.hosts:
        left = [process.argv for process in host.processes()]
        assert not left, left
        assert [line for line in host.run(["ss", "-Hltn"]).stdout.splitlines() if ":22 " not in line] == []
        assert list(host.home.glob("*/benchmarks/*/*")) == []
