"""Run the burn-in's worker by itself, as a provider would, with real torch and planted faults."""

import json
import os
import subprocess

import pytest
from support import ROOT
from support.burn import faulty_torch, plant

pytestmark = pytest.mark.slow


@pytest.fixture
def load(torch_env, tmp_path):
    def run(fault):
        plant(tmp_path, {"cpu": fault})
        argv = [torch_env / "bin/python", ROOT / "roles/benchmark/files/burn.py", "load", "cpu", "0.2"]
        env = {**os.environ, **faulty_torch(tmp_path), "HOME": str(tmp_path)}
        done = subprocess.run(argv, env=env, capture_output=True, text=True)
        return [json.loads(line.removeprefix("burn: ")) for line in done.stdout.splitlines()], done.stderr

    return run


def of_kind(events, kind, key):
    return [event[key] for event in events if event["event"] == kind]


def test_a_flip_in_one_of_the_first_products_is_counted_once_and_does_not_change_the_hash(load):
    healthy, _ = load(None)
    assert of_kind(healthy, "mismatch", "test") == []
    for number in (1, 2, 3):
        events, _ = load(f"flip {number}")
        assert of_kind(events, "mismatch", "product") == [number] and of_kind(events, "window", "wrong")[-1] == 1
        assert of_kind(events, "reference", "result") == of_kind(healthy, "reference", "result")


def test_a_device_that_is_always_wrong_in_the_same_way_is_found_without_a_peer(load):
    assert set(of_kind(load("flip always")[0], "mismatch", "test")) == {"exact"}


def test_a_flipped_bit_in_memory_is_located(load):
    (mismatch,) = [event for event in load("memory")[0] if event["event"] == "mismatch"]
    example = mismatch["example"]
    assert (mismatch["test"], mismatch["block"], mismatch["values"], example["index"]) == ("memory", 1, 1, 7)
    assert int(example["actual"], 16) ^ int(example["expected"], 16) == 1 << 40


def test_a_lack_of_memory_is_told_from_a_fault(load):
    assert load("full")[1].splitlines()[-1].startswith("cannot run: OutOfMemoryError")
    assert load("crash")[1].splitlines()[-1].startswith("failed: RuntimeError: CUDA error")
