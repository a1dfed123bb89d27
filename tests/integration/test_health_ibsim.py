"""health.yml on a simulated InfiniBand fabric, with the real opensm and ibnetdiscover.

The simulator runs on the lab's controller. Each host gets the sysfs tree that the simulator itself writes for its
adapter, and an ibnetdiscover that is attached to that adapter.
"""

import shutil
import subprocess

import pytest
from lab.host import GATEWAY
from support import eventually, require
from support.health import run_health

pytestmark = pytest.mark.slow

HOSTS = 5
FULL = "4xHDR"
# The simulator's tree lasts only while a client runs. The first call into libibumad makes it.
COPY_TREE = """
import ctypes, glob, shutil, sys
ctypes.CDLL("libibumad.so.3").umad_get_cas_names(ctypes.create_string_buffer(640), 32)
shutil.copytree(*glob.glob("sys-*/sys/class/infiniband"), sys.argv[1], dirs_exist_ok=True)
"""


def topology(rates):
    """Two switches with three cables between them. `rates` holds the odd cables', by one of their ends."""
    cables = [(f"node-{number}", 1, f"leaf{number % 2}", number + 1) for number in range(HOSTS)]
    cables += [("leaf0", port, "leaf1", port) for port in (6, 7, 8)]
    ends = {}
    for near, near_port, far, far_port in cables:
        rate = rates.get((near, near_port), FULL)
        ends.setdefault(near, []).append(f'[{near_port}] "{far}"[{far_port}] # "{far}" lid 0 {rate}\n')
        ends.setdefault(far, []).append(f'[{far_port}] "{near}"[{near_port}] # "{near}" lid 0 {rate}\n')
    return "\n".join(
        f'{"Switch 8" if name.startswith("leaf") else "Hca 1"} "{name}"\n{"".join(lines)}'
        for name, lines in ends.items()
    )


class Fabric:
    def __init__(self, lab, folder, rates):
        self.lab, self.folder = lab, folder
        (folder / "fabric.net").write_text(topology(rates))
        self.log = folder / "ibsim.log"
        with self.log.open("w") as log:
            command = ["stdbuf", "-oL", "ibsim", "-r", "-s", folder / "fabric.net"]
            self.simulator = lab.popen(command, stdin=subprocess.PIPE, stdout=log)
        eventually(lambda: ":7070" in lab.run(["ss", "-lun"]).stdout, "ibsim to listen")
        for host in lab.hosts:
            (folder / host.name).mkdir()
            host.mount(folder / host.name, "/sys/class/infiniband")
            attached = f"IBSIM_SERVER_NAME={GATEWAY} SIM_HOST={host.name}"
            host.install("ibnetdiscover", f'#!/bin/sh\n{attached} exec ibsim-run /usr/sbin/ibnetdiscover "$@"\n')

    def on(self, name, *command):
        env = {"IBSIM_SERVER_NAME": GATEWAY, "SIM_HOST": name, "OSM_CACHE_DIR": self.folder, "OSM_TMP_DIR": self.folder}
        result = self.lab.run(["ibsim-run", *command], env, cwd=self.folder)
        assert result.returncode == 0, result.stdout
        return result.stdout

    def manage(self):
        self.on("node-0", "opensm", "--once", "--log_file", self.folder / "opensm.log")

    def unlink(self, name):
        print(f'Unlink "{name}"[1]', file=self.simulator.stdin, flush=True)
        eventually(lambda: "State: Down" in self.on(name, "ibstat"), "the link to go down")

    def health(self):
        for host in self.lab.hosts:
            shutil.rmtree(self.folder / host.name / "ibsim0", ignore_errors=True)
            self.on(host.name, "/usr/bin/python3", "-c", COPY_TREE, self.folder / host.name)
        return run_health(self.lab, {"health_skip": ["ib_error_counters"]})  # the simulator's tree has none


@pytest.fixture
def fabric(make_lab, tmp_path):
    require("ibsim", "ibsim-run", "opensm", "ibnetdiscover")
    return lambda rates=None: Fabric(make_lab(HOSTS), tmp_path, rates or {})


def test_a_fabric_without_a_subnet_manager_then_healthy_then_with_a_cable_pulled(fabric):
    fabric = fabric()
    result = fabric.health()
    assert result.verdicts == {(f"node-{number}", "ib_port_state"): "fail" for number in range(HOSTS)}
    assert "no subnet manager" in result.stdout

    fabric.manage()
    result = fabric.health()
    assert result.alarms == {}
    seen = {name for name, check in result.findings if check == "ib_hosts_seen"}
    assert seen == {line.split('"')[1] for line in fabric.on("node-0", "ibhosts").splitlines() if line.startswith("Ca")}
    assert result.findings["node-2", "ib_partition_key"]["detail"] == "partition 0x7fff"

    fabric.unlink("node-3")
    fabric.manage()
    result = fabric.health()
    assert result.verdicts == {("node-3", "ib_port_state"): "fail"}
    assert "ibsim0 port 1 (cabled to leaf1 port 4) is Down (Polling)" in result.stdout


def test_a_narrow_link_a_slow_link_and_a_narrow_link_between_switches(fabric):
    fabric = fabric({("node-1", 1): "1xHDR", ("node-2", 1): "4xQDR", ("leaf0", 7): "1xHDR"})
    fabric.manage()
    result = fabric.health()
    assert result.verdicts == {
        ("node-0", "ib_switch_links"): "warn",
        ("node-1", "ib_link_rate"): "fail",
        ("node-2", "ib_link_rate"): "fail",
    }
    assert "(cabled to leaf0 port 3) runs at 40 Gb/s" in result.alarms["node-2", "ib_link_rate"]["detail"]
    assert "port 7 runs at 1x HDR where others run at 4x HDR" in result.stdout
