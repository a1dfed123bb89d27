"""What the names and formats of a checkpoint folder's files show."""

import io
import json
import os
import pickle
import zipfile

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.checkpoints.formats import inspect
from ansible_collections.muster.cluster.plugins.module_utils.checkpoints.grouping import group
from ansible_collections.muster.cluster.plugins.module_utils.checkpoints.model import File, FileKind
from ansible_collections.muster.cluster.plugins.module_utils.checkpoints.scanner import Scanner
from hypothesis import given
from hypothesis import strategies as st


def zip_file():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("archive/data.pkl", bytes(range(200)))
    return data.getvalue()


def safetensors_file():
    header = json.dumps({"weight": {"dtype": "U8", "shape": [200], "data_offsets": [0, 200]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(200)


SAMPLES = {
    "model.pt": zip_file(),
    "model.safetensors": safetensors_file(),
    "mean.npy": b"\x93NUMPY\x01\x00\x76\x00"
    + b"{'descr': '<f4', 'fortran_order': False, 'shape': (5, 10), }".ljust(117)
    + b"\n"
    + bytes(200),
    "state.pkl": pickle.dumps(list(range(100, 200)), protocol=4),
    "trainer_state.json": json.dumps({"global_step": 40, "log_history": [{"loss": 2.5}] * 3}, indent=2).encode(),
}


def contents(name, data):
    return inspect(io.BytesIO(data), name, len(data))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_is_complete_only_at_its_full_length(name):
    data = SAMPLES[name]
    assert contents(name, data).complete is True
    assert [size for size in range(len(data)) if contents(name, data[:size]).complete] == []
    assert [size for size in (0, *range(10, len(data))) if contents(name, data[:size]).complete is not False] == []


@given(st.sampled_from(list(SAMPLES)), st.integers(0, 12), st.binary(max_size=60))
def test_any_bytes_get_an_answer(name, length, rest):
    assert contents(name, SAMPLES[name][:length] + rest).kind in (FileKind.DATA, FileKind.DOCUMENT)


@pytest.mark.parametrize(
    "saves",
    [
        ["checkpoint-40/optimizer.pt checkpoint-40/global_step40/a.pt", "checkpoint-60/optimizer.pt"],
        ["epoch_1/step_10/model.pt", "epoch_1/step_20/model.pt"],
        ["1000/model.pt 1000/optimizer.pt", "2000/model.pt"],
        ["model_1000.pt optim_1000.pt", "model_2000.pt"],
        ["model-00001-of-00002.safetensors model-00002-of-00002.safetensors"],
        ["model_0.pt model_1.pt model_2.pt model_3.pt"],
        ["rank0/model.pt rank1/model.pt"],
        ["layer_1.pt layer_2.pt layer_7.pt"],
        ["last.pt optimizer.pt", "best.pt"],
        ["version_0/checkpoints/last.ckpt", "version_1/checkpoints/last.ckpt"],
    ],
)
def test_files_are_grouped_into_saves_by_their_names(saves):
    found = group([File(path, 1, 1) for save in saves for path in save.split()], world_size=4)
    assert [" ".join(file.path for file in save.files) for save in found] == saves


def test_temporary_files_belong_to_no_save():
    paths = ("tmp-checkpoint-40/model.pt", "model.pt.tmp", ".cache/model.pt", "model.pt.part")
    assert group([File(path, 1, 1) for path in paths], world_size=1) == []


def test_the_scanner_tells_a_log_from_a_rewrite_and_a_rename(tmp_path):
    scanner = Scanner(tmp_path)
    scanner.begin_attempt()
    for step in (1, 2):
        with open(tmp_path / "loss.txt", "a") as log:
            log.write("2.5\n")
        (tmp_path / "in-place.bin").write_bytes(bytes(step))
        (tmp_path / "draft").write_bytes(bytes(step))
        os.replace(tmp_path / "draft", tmp_path / "renamed.bin")
        assert scanner.scan()
    assert {path: (file.kind, file.rewrites, file.renamed) for path, file in scanner.files.items()} == {
        "loss.txt": (FileKind.LOG, 1, False),
        "in-place.bin": (FileKind.DATA, 1, False),
        "renamed.bin": (FileKind.DATA, 1, True),
    }
    assert not scanner.scan()
