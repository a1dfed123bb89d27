"""Which network NCCL used, and the two filters as Ansible runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from ansible.errors import AnsibleFilterError
from ansible_collections.muster.cluster.plugins.filter import diagnose, nccl_transport
from ansible_collections.muster.cluster.plugins.module_utils.diagnosis import transport
from support import ROOT, shared

IB = "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB ib0:fd00::1<0>"
ROCE = "NET/IB : Using [0]={[0] mlx5_0:1/RoCE, [1] mlx5_1:1:2/RoCE} [RO]; OOB eth0:10.1.1.1<0>"


def info(*texts):
    return [f"gpu-3:71:90 [2] NCCL INFO {text}" for text in texts]


def log(*texts):
    return "\n".join(info("cudaDriverVersion 12080", *texts))


@pytest.mark.parametrize(
    ("texts", "kind"),
    [
        ([IB, "Using network IB"], "ib"),
        ([ROCE, "Using network IB"], "roce"),
        (["NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_bond_0:1/RoCE", "Using network IBext_v10"], "ib"),
        (["NET/IB : No device found.", ROCE, "NET/Socket : Using [0]eth0:10.1.1.1<0>", "Using network IB"], "roce"),
        (["Count not open libibverbs.so", "Initialized NET plugin Socket", IB, "Using network IB"], "ib"),
        ([IB, "Using network NCCL RDMA Plugin v9"], "ib"),
        (["Ring 00 : 3 -> 4 [send] via NET/IB/0"], "ib"),
        (["NET/OFI Selected provider is efa, fabric is efa", "Using network AWS Libfabric"], "other"),
        (["NET/OFI Selected Provider is tcp (found 1 nics)", IB, "Using network IB"], "ib"),
        (["Using network UCX"], "other"),
        (["Using network SocketDirect"], "unknown"),
        (["NET/Plugin: Loaded net plugin IBext_v8", IB], "unknown"),
    ],
)
def test_a_job_that_is_not_on_sockets_is_never_reported_as_sockets(texts, kind):
    reader = transport.TransportReader()
    for line in info(*texts):
        reader.feed(line)
        assert reader.result()["transport"] != "socket"
    assert (reader.result()["transport"], reader.result()["reason"]) == (kind, None)


@pytest.mark.parametrize(
    ("texts", "reason"),
    [
        (["NET/IB : No device found.", "NCCL_IB_DISABLE set by environment to 1."], "NCCL_IB_DISABLE is set"),
        (["NCCL_IB_DISABLE set by environment to 0.", "NET/IB : No device found."], "no active RDMA port"),
        (["Count not open libibverbs.so", "NET/IB : No device found."], "no active RDMA port"),
        (["Failed to open libibverbs.so[.1]"], "libibverbs"),
        (["NCCL_NET set by environment to Socket"], "NCCL_NET asks for sockets"),
        (["NET/IB : Unable to open device mlx5_0"], "/dev/infiniband"),
        (["NET/OFI No eligible providers were found"], "fi_info -p efa"),
        (["Could not open libibverbs.so"], "could not load libibverbs"),
        ([IB, "Using network IB"], "did not say"),
    ],
)
def test_sockets_come_with_their_reason(texts, reason):
    found = transport.nccl_transport(info(*texts, "Using network Socket"))
    assert (found["transport"], found["evidence"]) == ("socket", *info("Using network Socket"))
    assert reason in found["reason"]


def test_libfabric_over_tcp_is_sockets():
    found = transport.nccl_transport(info("NET/OFI Selected Provider is tcp", "Using network Libfabric"))
    assert found["transport"] == "socket"
    assert "FI_PROVIDER" in found["reason"]


def test_a_script_that_quotes_nccl_proves_nothing():
    assert transport.nccl_transport(["+ grep 'NCCL.*Using network Socket' old.log"])["transport"] == "unknown"


def test_details():
    lines = info("NCCL version 2.27.7+cuda12.9", IB, "Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0(1)/GDRDMA")
    found = transport.nccl_transport(lines)
    assert (found["version"], found["devices"], found["gpudirect"]) == ("2.27.7", ["mlx5_0", "mlx5_1"], True)


@pytest.mark.parametrize(
    ("name", "kind"), [("ib-hfi1-one-rank", "ib"), ("ibext-roce", "roce"), ("socket-no-libibverbs", "socket")]
)
def test_field_samples(name, kind):
    text = shared(f"field/outputs/nccl-info/{name}.txt").read_text()
    assert nccl_transport.nccl_transport(text)["transport"] == kind


@pytest.mark.parametrize(
    ("kinds", "kind"),
    [
        ("ib ib", "ib"),
        ("ib unknown socket", "socket"),
        ("ib unknown", "unknown"),
        ("ib roce", "other"),
        ("", "unknown"),
    ],
)
def test_combine(kinds, kind):
    assert transport.combine(kinds.split()) == kind


def test_chatter():
    assert transport.is_chatter("[default0]:" + info(IB)[0])
    assert not transport.is_chatter("gpu-3:71:90 [2] init.cc:1 NCCL WARN Cuda failure")
    assert not transport.is_chatter("set NCCL_DEBUG to see NCCL INFO lines")


def test_the_filter_takes_lines_texts_or_a_mapping():
    good, bad = log(ROCE, "Using network IB"), log("Using network Socket")
    assert nccl_transport.nccl_transport(good.splitlines())["transport"] == "roce"
    assert nccl_transport.nccl_transport([good, bad])["transport"] == "socket"
    assert nccl_transport.nccl_transport([good, ""])["transport"] == "unknown"
    found = nccl_transport.nccl_transport({"a": good, "b": bad})
    assert (found["node"], found["nodes"]) == ("b", {"a": "roce", "b": "socket"})


@pytest.mark.parametrize("value", [None, 3, {}, {"a": {"stdout": ""}}])
def test_input_that_is_not_a_log_is_refused(value):
    with pytest.raises(AnsibleFilterError, match=r"muster\.cluster\.diagnose"):
        diagnose.diagnose(value)


def ansible(program, *arguments):
    command = [Path(sys.executable).with_name(program), *arguments]
    environment = {**os.environ, "ANSIBLE_COLLECTIONS_PATH": str(ROOT / "collections")}
    done = subprocess.run(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_ansible_runs_the_filters(tmp_path):
    logs = {"a": log("Using network IB"), "b": log("Using network IB") + "\n[rank9]: KeyError: '{{ x }}'"}
    for node, text in logs.items():
        (tmp_path / node).write_text(text)
    given = f"dict(a=lookup('file', '{tmp_path}/a'), b=lookup('file', '{tmp_path}/b'))"
    message = f"{{{{ ({given} | muster.cluster.diagnose).node }}}} on "
    message += f"{{{{ ({given} | muster.cluster.nccl_transport).transport }}}}"
    assert "b on ib" in ansible("ansible", "localhost", "-m", "debug", "-a", json.dumps({"msg": message}))


def test_ansible_doc_shows_the_filters():
    names = ["muster.cluster.diagnose", "muster.cluster.nccl_transport"]
    shown = json.loads(ansible("ansible-doc", "-t", "filter", "--json", *names))
    assert all(shown[name]["return"]["_value"]["contains"] for name in names)
