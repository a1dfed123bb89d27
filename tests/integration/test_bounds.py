"""Output and callers that must not harm a healthy job."""

import re

from support.stage import Stage, peak_megabytes

# Each is sent to every port that the supervisor listens on.
KNOCK = r"""
import json, socket, sys
hello = json.dumps({"node": "node-1", "nonce": "0", "proof": "0", "method": "run"}).encode()
for port in sys.argv[2:]:
    for data in (b"GET / HTTP/1.0\r\n\r\n", b"\xff" * 4, len(hello).to_bytes(4, "big") + hello, b"\0\0\0\2[]"):
        with socket.create_connection((sys.argv[1], port)) as line:
            line.sendall(data)
            try:
                print(line.recv(100))
            except ConnectionResetError:
                print(b"")
"""


def test_a_flood_is_rotated_and_does_not_grow_the_supervisor(lab):
    stage = Stage(lab, launch_log_limit=4, launch_secrets=["KEY"], KEY="xxxxxxxy").start(2)
    before = peak_megabytes(lab.hosts[0])
    stage.do(0, "for _ in range(100): os.write(1, b'x' * 1_000_000)")
    stage.do(0, "os.write(1, os.urandom(500_000)); print(*(f'\\r{n}%' for n in range(101))); print('the end')")
    assert peak_megabytes(lab.hosts[0]) < before + 15
    stage.tell([0, 1], "sys.exit(0)")
    assert stage.finish()["state"] == "succeeded"
    assert sum(path.stat().st_size for path in stage.node_folder(lab.hosts[0]).glob("output-*")) <= 4_000_000
    assert "rotated away" in stage.log("node-0") and stage.log("node-0").endswith("the end\n")
    assert "\n100%\nthe end\n" in stage.screen


def test_a_full_disk_kills_neither_the_job_nor_its_record(make_lab):
    lab = make_lab(2)
    for host in lab.hosts:
        host.small_disk(host.home / ".muster/runs", "1m")
    stage = Stage(lab).start(2)
    stage.do([0, 1], "print('x' * 3_000_000)")
    stage.do([0, 1], "time.sleep(1.5)")
    stage.tell([0, 1], "sys.exit(0)")
    record = stage.finish()
    assert record["state"] == "succeeded"
    assert "No space left" in record["warnings"][0]


def test_callers_without_the_token_get_no_answer(lab):
    stage = Stage(lab, launch_checkpoint_dir="out").start(2)
    head, other = lab.hosts
    ports = re.findall(r"\[fd77::10\]:(\d+)", head.run(["ss", "-ltnH"]).stdout)
    assert len(ports) == 2
    assert other.run(["python3", "-c", KNOCK, head.fabric_address, *ports]).stdout == "b''\n" * 8
    stage.tell([0, 1], "sys.exit(0)")
    assert (stage.finish()["state"], stage.record["attempts"]) == ("succeeded", 1)
