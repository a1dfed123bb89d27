"""Sample GPUs, ports and the kernel log, through stand-ins for nvidia-smi, sysfs and dmesg."""

import os
import time
from dataclasses import replace

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.metrics import hardware as sampling
from ansible_collections.muster.cluster.plugins.module_utils.metrics.hardware import GpuSampler, XidWatcher
from ansible_collections.muster.cluster.plugins.module_utils.metrics.ports import PortSampler
from support import hardware, shared
from support.catalogue import CATALOGUE
from support.node_files import NodeFiles, write

BUSY = "97, 61440, 612.40, 64, 1980, 1980, 0x0000000000000004"
IDLE = "0, 4, 70.10, 31, 345, 1980, 0x0000000000000001"


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(name, text):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    return install


def smi(*rows):
    answer = "".join(f"GPU-{index}, {row}\n" for index, row in enumerate(rows))
    return hardware.nvidia_smi(len(rows)).replace("in\n", f"in\n*utilization*) printf '{answer}' ;;\n", 1)


def test_nvidia_smi_knows_every_field_that_is_asked_for():
    header = shared("field/outputs/nvidia-smi-csv/h100-all-fields.txt").read_text().partition("\n")[0]
    assert set(sampling.GPU_FIELDS) <= {name.split()[0] for name in header.split(",")}


def test_a_sample_has_each_gpus_figures_and_names_throttling_and_a_low_clock(install):
    throttled, mig = "99, 61440, 480.00, 89, 1100, 1980, 0x0000000000000048", "[N/A], 9, [N/A], 30, 1980, 1980, [N/A]"
    install("nvidia-smi", smi(BUSY, throttled, BUSY, IDLE, mig))
    sampler = GpuSampler(workers=5)
    assert sampler.sample(0) == {
        "gpus": [0, 1, 2, 3, 4],
        "use": [97, 99, 97, 0, None],
        "memory_mib": [61440, 61440, 61440, 4, 9],
        "power_w": [612.4, 480, 612.4, 70.1, None],
        "temperature_c": [64, 89, 64, 31, 30],
    }
    assert sampler.notes == [
        "GPU 1 is throttled (hardware thermal slowdown)",
        "GPU 1 runs at 1100 MHz, the others at 1980 MHz",
    ]


@pytest.mark.parametrize(("workers", "expected"), [(2, ["GPU 1 was idle for 5 min"]), (1, [])])
def test_a_gpu_that_stays_idle_is_a_warning_unless_no_worker_needs_it(install, workers, expected):
    sampler = GpuSampler(workers)
    for now, second in ((0, IDLE), (200, BUSY), (300, IDLE), (599, IDLE)):
        install("nvidia-smi", smi(BUSY, second))
        sampler.sample(now)
    assert sampler.warnings == {}
    sampler.sample(600)
    assert [text[:24] for text in sampler.warnings.values()] == expected


def test_a_driver_that_hangs_is_not_asked_again(install, monkeypatch, tmp_path):
    install("nvidia-smi", smi(BUSY))
    sampler = GpuSampler(1)
    sampler.sample(0)
    monkeypatch.setattr(sampling, "TIMEOUT", 0.2)
    install("nvidia-smi", "#!/bin/sh\nexec sleep 30\n")
    assert sampler.sample(1) == {}
    assert "The driver may be stuck" in sampler.warnings["nvidia-smi"]
    install("nvidia-smi", smi(BUSY))
    assert sampler.sample(2) == {}


def test_ports_give_their_traffic_and_only_the_errors_and_outages_of_this_run(tmp_path):
    hardware.write_sysfs(tmp_path, hardware.rails(3, mlx5_2={"state": "DOWN"}))
    hardware.write_counters(tmp_path / "mlx5_0", port_xmit_data=5, port_rcv_data=9, symbol_error=70, link_downed=3)
    sampler, began = PortSampler(tmp_path), time.monotonic()
    assert (sampler.sample(began)["errors"], sampler.warnings) == ([0, 0], {})
    hardware.write_counters(tmp_path / "mlx5_0", port_xmit_data=5 + 125 * 10**9, port_rcv_data=0, symbol_error=72)
    assert sampler.sample(began + 10) == {
        "ports": ["mlx5_0:1", "mlx5_1:1"],
        "sent_gbps": [400, None],
        "received_gbps": [None, None],  # a counter was reset, and the other port has none
        "errors": [2, 0],
    }
    hardware.write_sysfs(tmp_path, hardware.rails(1, mlx5_0={"state": "DOWN"}))
    sampler.sample(began + 20)
    hardware.write_counters(tmp_path / "mlx5_0", link_downed=4)
    sampler.sample(began + 30)
    assert sampler.notes == ["mlx5_0:1 has had 2 link errors in this run", "mlx5_0:1 went down once"]
    assert sampler.warnings["link"].startswith("The link of mlx5_0:1 went down once")


def test_a_real_nodes_ports_have_the_counters():
    row = PortSampler(shared("field/sysfs-h100")).sample(time.monotonic() + 1)
    assert len(row["ports"]) >= 8
    assert row["sent_gbps"].count(0) >= 8


@pytest.mark.parametrize("before", ["", "[ 1.0] NVRM: Xid (PCI:0000:19:00): 31, pid=1\n"])
def test_only_an_xid_after_the_start_is_a_warning(install, before):
    watcher = XidWatcher()
    install("dmesg", f"#!/bin/sh\nprintf '{before}'")
    watcher.check()
    watcher.check()
    assert watcher.warnings == {}
    install("dmesg", f"#!/bin/sh\nprintf '{before}[ 9.0] NVRM: Xid (PCI:0000:19:00): 31, pid=2\n'")
    watcher.check()
    assert "Xid (PCI:0000:19:00): 31, pid=2" in watcher.warnings["Xid 31"]


def test_efas_own_counters_give_its_traffic_and_errors(tmp_path):
    files = NodeFiles(replace(CATALOGUE["aws-p5"], gpus=0, nics=CATALOGUE["aws-p5"].nics[:1]), tmp_path)
    sampler = PortSampler(tmp_path / "sys/class/infiniband")
    write(files.port("rdmap79s0") / "hw_counters", {"tx_bytes": 125_000_000_000, "rx_drops": 3})
    row = sampler.sample(time.monotonic() + 1000)
    assert (row["sent_gbps"], row["errors"]) == ([pytest.approx(1, 0.05)], [3])
