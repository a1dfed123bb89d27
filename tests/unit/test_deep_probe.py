"""The deep probe, on samples from real machines."""

import csv
import os
import shlex
import sys

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.probe import rdma
from ansible_collections.muster.cluster.plugins.module_utils.probe.deep import (
    gather,
    nvidia,
    ports,
    software,
    sweep,
    xids,
)
from ansible_collections.muster.cluster.plugins.plugin_utils.inventory import payload
from support import hardware, shared

# Answers by field name, and refuses a whole query for one name that it does not know, as the real one does.
SMI = """#!{python} -S
import sys
cells = {cells!r}
fields = sys.argv[1].partition("=")[2].replace("gpu_uuid", "uuid").split(",")
if sys.argv[1] != "nvlink":
    for field in set(fields) - set(cells):
        sys.exit(f'Field "{{field}}" is not a valid field to query.')
    print(", ".join(cells[field] for field in fields))
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def put(name, text):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return put


def printing(text, status=0):
    return f"#!/bin/sh\nprintf %s {shlex.quote(text)}\nexit {status}\n"


def real_fields(sample):
    lines = shared(f"field/outputs/nvidia-smi-csv/{sample}-all-fields.txt").read_text().splitlines()
    header, row = list(csv.reader(lines, skipinitialspace=True))[:2]
    return {title.partition(" [")[0]: cell for title, cell in zip(header, row, strict=True)}


def vitals(install, cells):
    install("nvidia-smi", SMI.format(python=sys.executable, cells=cells))
    [found], errors = nvidia.read_vitals([{"index": 0, "uuid": cells["uuid"], "driver": cells["driver_version"]}], 60)
    return found, errors


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("h100", {"slot": "0000:00:09", "remap_pending": False, "fabric_state": "Completed", "slowdown_reasons": 1}),
        ("h200-mig", {"slot": "0000:83:00", "remap_pending": None, "fabric_status": "Success"}),
        ("l40s", {"temperature": 63, "fabric_state": None, "slowdown_reasons": 0}),
    ],
)
def test_real_drivers_answer_every_query(install, sample, expected):
    found, errors = vitals(install, real_fields(sample))
    assert errors == {}
    assert found.items() >= {"ecc_enabled": True, "ecc_uncorrected": 0, "pcie_width": 16, **expected}.items()


def test_an_old_driver_is_queried_with_old_field_names_and_only_unknown_queries_fail(install):
    cells = {name.replace("_event_", "_throttle_"): cell for name, cell in real_fields("h100").items()}
    del cells["fabric.state"]
    found, errors = vitals(install, cells | {"driver_version": "470.82.01"})
    assert (found["slowdown_reasons"], found["pcie_width"], list(errors)) == (1, 16, ["fabric"])


@pytest.mark.parametrize(
    ("sample", "links"),
    [("h100", {0: 18}), ("a100-8gpu", dict.fromkeys(range(8), 12)), ("v100-two-inactive", {3: 4}),
     ("l40s-unsupported", {})],
)  # fmt: skip
def test_real_nvlink_listings(sample, links):
    assert nvidia.read_nvlinks(shared(f"field/outputs/nvidia-smi-nvlink/{sample}.txt").read_text()) == links


def test_a_gpu_whose_links_are_all_down():
    message = shared("field/outputs/nvidia-smi-nvlink/all-inactive.txt").read_text()
    assert nvidia.read_nvlinks(f"GPU 2: NVIDIA A100\n{message}") == {2: 0}


def test_a_hung_driver_is_not_asked_again_but_the_kernel_log_is_read(install, tmp_path):
    install("nvidia-smi", f"#!/bin/sh\ntouch {tmp_path}/asked\n")
    install("dmesg", printing("[ 0.1] NVRM: Xid (PCI:0000:9B:00): 119, a\n[ 0.2] NVRM: Xid (PCI:0000:9B:00): 119, b\n"))
    facts = hardware.facts()
    facts["gpus"] |= {"vendor": "nvidia", "error": "hung"}
    options = {"timeout": 60, "home": str(tmp_path), "scratch": None, "node": "a", "sweep": False}
    [xid] = gather.deepen(facts, 0, options)["gpus"]["xids"]
    assert (xid["code"], xid["slot"], xid["count"], xid["line"][-1]) == (119, "0000:9b:00", 2, "b")
    assert xid["age"] > 0
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize(("journal", "readable"), [("[    0.000000] node kernel: Linux\n", True), ("", False)])
def test_without_root_the_journal_stands_in_for_dmesg_unless_it_shows_nothing(install, journal, readable):
    install("dmesg", printing("read kernel buffer failed", 1))
    install("journalctl", printing(journal))
    assert xids.kernel_log(60) == (readable, journal or "read kernel buffer failed")


def test_a_real_h100_nodes_counters():
    root = shared("field/sysfs-h100")
    port = ports.port_details(root, rdma.adapters(root))["mlx5_0:1"]
    assert (len(port["counters"]), port["counters"]["port_rcv_errors"]) == (len(ports.COUNTERS), 14)
    assert (port["board"], port["guid"], port["partition_keys"]) == ("MT_0000000838", None, [])


def test_a_virtual_function(tmp_path):
    hardware.write_sysfs(tmp_path, hardware.rails(1))
    files = {
        "device/current_link_width": "255",
        "ports/1/counters/symbol_error": "N/A (no PMA)",
        "ports/1/gids/0": "fe80:0000:0000:0000:0015:5dff:fd33:ff0b",
        **{f"ports/1/pkeys/{index}": key for index, key in enumerate(["0x8005", "0x7fff", "0x0000"])},
    }
    for name, text in files.items():
        (tmp_path / "mlx5_0" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "mlx5_0" / name).write_text(f"{text}\n")
    [port] = ports.port_details(tmp_path, rdma.adapters(tmp_path)).values()
    assert (port["guid"], port["partition_keys"]) == ("00155dfffd33ff0b", [0x8005, 0x7FFF])
    assert (port["counters"], port["pcie_width"]) == ({}, None)


@pytest.mark.parametrize(
    ("sample", "stack"), [("mlnx-5.5", "MLNX_OFED_LINUX-5.5-1.0.3.2"), ("internal-no-colon", "OFED-internal-4.7-3.2.9")]
)
def test_real_ofed_versions(install, sample, stack):
    install("ofed_info", printing(shared(f"field/outputs/ofed_info/{sample}.txt").read_text()))
    assert software.rdma_software(60)["stack"] == stack


def test_a_real_sweep():
    found = sweep.read_sweep(shared("field/captured/ibsim/degraded-ibnetdiscover-p.txt").read_text())
    assert (len(found["adapters"]), len(found["trunks"])) == (4, 2)
    narrow = {"rate": "1x HDR", "near": "node3 mlx5_0 port 1", "far": "leaf2 port 1"}
    assert found["adapters"]["0000000000100005"] == narrow


@pytest.mark.parametrize(("layer", "count"), [("InfiniBand", 1), (None, 1), ("Ethernet", 0), ("Unknown", 0)])
def test_a_port_is_swept_unless_it_names_another_link_layer(install, layer, count):
    install("ibnetdiscover", printing(f"CA 2 1 0x{1:016x} 4x HDR - SW 1 1 0x{2:016x} ( 'node' - 'leaf' )"))
    port = {"device": "mlx5_0", "number": 1, "link_layer": layer, "physical_state": "LinkUp"}
    assert len(sweep.sweeps([{"node_local": None, "ports": [port]}], {"mlx5_0:1": {"guid": f"{1:016x}"}}, 60)) == count


def test_the_inventorys_script_leaves_out_the_deep_probe():
    assert b"ibnetdiscover" not in payload.script()
