"""Which of several errors is reported as the root cause, in logs of any shape."""

import subprocess
import sys
import tracemalloc

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.diagnosis import stream
from ansible_collections.muster.cluster.plugins.module_utils.diagnosis.causes import remedy
from ansible_collections.muster.cluster.plugins.module_utils.diagnosis.reader import (
    diagnose,
    diagnose_file,
    first_cause,
)
from hypothesis import given
from hypothesis import strategies as st

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB"
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:1] Connection closed by peer [10.1.1.1]:5"
TIMEOUT = "[rank0]:[E101 a.cpp:1] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)"
NO_NAME = "[W a.cpp:1] [c10d] The IPv6 network addresses of (head, 5) cannot be retrieved (gai error: -2 - unknown)."
SOCKET = "gpu-3:71:90 [2] NCCL INFO Using network Socket"
PROGRESS = [f"step {step}: loss 2.5" for step in range(40)]


def raised(exception, prefix="", file="train.py", source="main()"):
    lines = ["Traceback (most recent call last):", f'  File "{file}", line 3, in run', f"    {source}", exception]
    return [prefix + line for line in lines]


def ended(rank, code):
    return [f"[muster] rank {rank} ended with exit code {code}"]


def torchrun_failed(rank, code):
    return [
        f"E0101 api.py:1] failed (exitcode: {code}) local_rank: 3 (pid: 9) of binary: python",
        *raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", file="torch/distributed/run.py"),
        "Root Cause (first observed failure):",
        f"  rank      : {rank} (local_rank: 3)",
        f"  exitcode  : {code} (pid: 9)",
    ]


def root_cause(*parts, failed=True):
    cause = diagnose([line for part in parts for line in part], failed)
    return cause["id"], cause["rank"]


def test_a_cause_outranks_secondary_errors_printed_before_it():
    assert root_cause(raised(PEER, "[rank8]: "), [TIMEOUT], raised(OOM, "[rank11]: "), ended(8, 1)) == ("cuda_oom", 11)


def test_interleaved_tracebacks_keep_their_ranks():
    pairs = zip(raised(PEER, "[rank1]: "), raised("data.BadShard: 7", "[rank2]: "), strict=True)
    assert root_cause(*pairs) == ("user_exception", 2)


def test_interleaved_tracebacks_without_prefixes():
    pairs = zip(raised(PEER), raised("StopIteration"), strict=True)
    assert root_cause(*pairs, ended(5, 1)) == ("user_exception", 5)


@pytest.mark.parametrize(
    "prefix", ["[default3]:", "3: ", "2025-01-01 10:00:00,123 INFO - ", "\x1b[36m(Worker pid=3)\x1b[0m "]
)
def test_a_prefix_is_neither_a_rank_nor_in_the_way(prefix):
    assert root_cause(raised("queue.Empty", prefix), failed=False) == ("user_exception", None)


@pytest.mark.parametrize(
    ("code", "cause_id"), [(137, "host_oom"), (139, "segfault"), (143, "terminated"), (3, "unknown"), (1, "unknown")]
)
def test_exit_codes_give_the_cause_and_the_global_rank(code, cause_id):
    assert root_cause(PROGRESS, ended(11, code)) == (cause_id, 11)
    assert root_cause(PROGRESS, torchrun_failed(11, 128 - code if code > 128 else code)) == (cause_id, 11)


def test_the_launchers_traceback_is_never_the_users():
    assert root_cause(raised("ValueError: x"), torchrun_failed(11, 1)) == ("user_exception", 11)
    assert root_cause(raised("AssertionError", file="torch/distributed/launcher/api.py"))[0] == "unknown"


def test_a_rank_that_exits_silently_outranks_its_peers_secondary_error():
    assert root_cause(raised(PEER, "[rank2]: "), ended(3, 1), ended(2, 1)) == ("unknown", 3)
    assert root_cause(raised(PEER, "[rank2]: "), ended(2, 1), ended(3, 137)) == ("host_oom", 3)
    assert root_cause(raised(PEER, "[rank2]: "), ended(2, 1), ended(3, 143)) == ("peer_lost", 2)
    assert root_cause([TIMEOUT], ended(0, 134)) == ("collective_timeout", 0)


def test_the_kill_that_follows_a_stop_is_not_an_oom():
    assert root_cause(ended(0, 143), ended(1, 137))[0] == "terminated"
    assert (
        root_cause(["W0101 api.py:1] Received 15 death signal, shutting down workers"], ended(1, 137))[0]
        == "terminated"
    )


def test_an_error_that_the_job_survived_is_not_blamed_for_its_end():
    caught = raised("ModuleNotFoundError: No module named 'apex'")
    assert root_cause(caught, PROGRESS, ended(1, 137)) == ("host_oom", 1)
    assert root_cause(caught, PROGRESS, raised(PEER))[0] == "peer_lost"
    assert root_cause(caught, PROGRESS * 10, ended(1, 1))[0] == "unknown"
    assert root_cause(caught, PROGRESS, raised("ValueError: x"))[0] == "user_exception"


def test_an_exception_is_reported_although_other_ranks_keep_printing():
    assert root_cause(raised(OOM, "[rank1]: "), PROGRESS, [TIMEOUT]) == ("cuda_oom", 1)
    assert root_cause(raised(OOM), PROGRESS, ended(1, 1)) == ("cuda_oom", 1)
    assert root_cause(raised(OOM), ended(1, 1), PROGRESS, raised(PEER)) == ("cuda_oom", 1)


@pytest.mark.parametrize(
    "lines",
    [
        ["Exception ignored in: <function Pool.__del__>", *raised("OSError: [Errno 9] Bad file descriptor")],
        raised("RuntimeError: cannot compile", "[rank0]:W0101 10:00:00.1 7 convert_frame.py:1] "),
        [NO_NAME, *PROGRESS[:1]],
        [*raised("KeyError: 1"), *PROGRESS],
        ["gpu-3:71:90 [2] NCCL INFO comm 0x1 rank 0 nRanks 8 nNodes 1 localRanks 8", SOCKET],
    ],
)
def test_noise_in_a_healthy_log(lines):
    assert diagnose(lines)["id"] == "none"


def test_source_code_in_a_traceback_proves_nothing():
    assert root_cause(raised("TypeError: x", source='if "CUDA out of memory" in error:'))[0] == "user_exception"


def test_chained_exceptions():
    then = ["", "During handling of the above exception, another exception occurred:", ""]
    assert "ValueError: x" in diagnose([*raised("KeyError: 1"), *then, *raised("ValueError: x")])["evidence"]
    assert root_cause(raised("KeyError: 1"), then, raised(PEER))[0] == "user_exception"
    assert root_cause(raised(PEER), then, raised("KeyError: 1"))[0] == "peer_lost"
    assert root_cause(raised("KeyError: 1"), then, raised(OOM))[0] == "cuda_oom"


def test_the_frames_tell_a_cut_checkpoint_from_other_ends_of_file():
    assert root_cause(raised("EOFError", file="/env/torch/serialization.py"))[0] == "bad_checkpoint"
    assert root_cause(raised("EOFError"))[0] == "user_exception"


def test_a_warning_is_blamed_only_for_what_it_explains():
    gave_up = ["[E a.cpp:1] [c10d] The client socket has timed out after 9s while trying to connect to (head, 5)."]
    assert root_cause([NO_NAME], gave_up)[0] == "name_resolution"
    assert root_cause([NO_NAME, SOCKET], raised("ValueError: x"))[0] == "user_exception"
    assert root_cause([NO_NAME, SOCKET], ended(0, 3))[0] == "unknown"
    assert root_cause([NO_NAME, SOCKET, TIMEOUT])[0] == "collective_timeout"
    assert root_cause([SOCKET])[0] == "unknown"
    old = ["a.py:1: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old"]
    assert root_cause(old, raised("RuntimeError: No CUDA GPUs are available"))[0] == "driver_mismatch"


def test_unknown_shows_the_last_lines_without_notes_or_chatter():
    cause = diagnose([*PROGRESS, "giving up", SOCKET, "[muster] stopping", *ended(0, 2)])
    assert cause["evidence"].splitlines() == [*PROGRESS[-3:], "giving up", *ended(0, 2)]


def test_an_unexplained_nccl_error_outranks_the_stop_that_follows():
    stop = ["W0101 api.py:1] Sending process 7 closing signal SIGTERM"]
    assert root_cause(raised("torch.distributed.DistBackendError: NCCL error in: a.cpp:1", "[rank2]: "), stop) == (
        "unknown",
        2,
    )


@pytest.mark.parametrize("ending", [ended(0, 134), torchrun_failed(0, -6)])
def test_an_abort_at_exit_is_explained_unless_an_error_came_first(ending):
    abort = ["terminate called without an active exception", *ending]
    cause = diagnose([*PROGRESS, *abort], failed=True)
    assert (cause["id"], cause["rank"], "destroy_process_group" in cause["advice"]) == ("unknown", 0, True)
    assert root_cause(raised("KeyError: 'x'"), abort) == ("user_exception", 0)
    assert "destroy_process_group" not in diagnose(["ncclInternalError: check failed", *abort], failed=True)["advice"]


def test_unknown_under_torchrun_shows_the_jobs_last_lines():
    cause = diagnose([*PROGRESS, "giving up", *torchrun_failed(11, 2)])
    assert "giving up" in cause["evidence"]
    assert "exitcode: 2" in cause["evidence"]


@pytest.mark.parametrize(
    ("logs", "index"),
    [
        ([raised(PEER), [TIMEOUT], ended(4, 143), raised(OOM)], 3),
        ([raised(PEER), [TIMEOUT], ended(4, 3)], 2),
        ([PROGRESS, [TIMEOUT]], 0),
        ([[TIMEOUT], PROGRESS], 0),
        ([ended(0, 137), raised("ValueError: x")], 0),
        ([raised(PEER), [NO_NAME], ended(4, 3)], 2),
        ([["NCCL WARN NET/IB : Got completion from peer 10.1.1.1<5> with error 12"], ended(9, 139)], 1),
        ([raised("ValueError: x"), raised("RuntimeError: CUDA error: uncorrectable ECC error encountered")], 1),
    ],
)
def test_the_node_to_blame(logs, index):
    assert first_cause([diagnose(log, failed=True) for log in logs]) == index


def test_a_cause_from_the_supervisor_outranks_secondary_errors():
    assert first_cause([diagnose([TIMEOUT]), {"id": "node_lost", "evidence": "", "advice": "", "rank": None}]) == 1


def test_a_real_traceback_after_a_progress_bar(tmp_path):
    (tmp_path / "a.py").write_text(
        "import sys\nclass Halt(Exception): pass\nsys.stderr.write('\\r 10%|#   | 1/10')\nraise Halt('no data')\n"
    )
    stderr = subprocess.run([sys.executable, tmp_path / "a.py"], capture_output=True).stderr
    (tmp_path / "log").write_bytes(stderr.replace(b"\n", b"\r\n"))
    assert diagnose_file(tmp_path / "log")["evidence"] == "Halt: no data"


@pytest.mark.parametrize("shift", range(0, 150, 13))
def test_a_traceback_across_two_blocks(tmp_path, shift):
    (tmp_path / "log").write_text("x" * (stream.BLOCK - shift) + "\n" + "\n".join(raised(OOM, "[rank4]: ")))
    cause = diagnose_file(tmp_path / "log")
    assert (cause["id"], cause["rank"], cause["evidence"]) == ("cuda_oom", 4, "[rank4]: " + OOM)


@pytest.mark.parametrize("filler", ["x", "\r 10%|#   | 1/10", "step 1: loss 2.5 in 13 ms on 16 GPUs\n"])
def test_memory_does_not_grow_with_the_log(tmp_path, filler):
    text = filler * (8_000_000 // len(filler)) + OOM
    (tmp_path / "log").write_text(text)
    tracemalloc.start()
    causes = [diagnose_file(tmp_path / "log"), diagnose([text])]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 7_000_000
    for cause in causes:
        assert cause["id"] == "cuda_oom"
        assert "CUDA out of memory" in cause["evidence"]
        assert len(cause["evidence"]) <= stream.MAX_EVIDENCE_LENGTH


def test_many_similar_lines_do_not_hide_an_error():
    flood = [f"try {attempt}: CUDA out of memory, retrying" for attempt in range(500)]
    assert root_cause(flood, ["what(): CUDA out of memory"], flood)[0] == "cuda_oom"


def test_a_line_of_nothing_but_prefixes_is_read_to_its_end():
    assert diagnose(["1: " * 600 + "Error"])["id"] == "none"


@given(st.lists(st.text() | st.sampled_from([*raised(OOM), *raised(PEER, "[rank1]: "), *torchrun_failed(1, -9)])))
def test_any_log_of_a_failed_job_has_a_cause(lines):
    cause = diagnose(lines, failed=True)
    assert cause["id"] != "none"
    assert cause["evidence"]


def test_the_allocators_warning_explains_only_a_vague_exception_that_follows_at_once():
    warning = ["[W1 CUDACachingAllocator.cpp:1] expandable_segments: memory mapping failed with OOM on device 1"]
    vague = raised("RuntimeError: run_func_( container_handle_ ) API call failed at model_container_runner.cpp")
    assert root_cause(warning, vague)[0] == "cuda_oom"
    assert root_cause(warning, PROGRESS[:1], vague)[0] == "user_exception"
    assert root_cause(warning, raised("KeyError: 1"))[0] == "user_exception"


def test_a_later_line_of_an_exceptions_message_names_the_cause():
    limited = ["", "429 Too Many Requests: you have reached your 'api' rate limit.", "Retry after 55 seconds (0/500)."]
    cause = diagnose([*raised("huggingface_hub.errors.HfHubHTTPError: (Request ID: 1)"), *limited])
    assert (cause["id"], "Retry after 55 seconds" in cause["evidence"]) == ("hub_rate_limit", True)
    wrapper = raised("torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:", "[rank2]: ")
    assert root_cause(wrapper, ["[rank2]: OSError: [Errno 116] Stale file handle"]) == ("storage_error", 2)


@pytest.mark.parametrize(
    ("losses", "cause_id"),
    [
        (["loss: 2.1", "loss: nan", "loss: nan", "loss: inf"], "diverged"),
        (["{'loss': 0.0, 'grad_norm': nan, 'epoch': 0.1}"] * 3, "diverged"),
        (["Epoch 1: 5/50 [00:01<00:09, 4it/s, train_loss_step=nan.0]", "loss/train=nan", "Loss: [nan]"], "diverged"),
        (["loss: 2.1", "loss: nan"], "none"),
        (["loss: nan"] * 5 + ["loss: 2.1"], "none"),
        (["val_loss=nan train_loss=2.1"] * 5, "none"),
        (["loss: nan"] * 5 + [OOM], "cuda_oom"),
    ],
)
def test_only_a_loss_that_stays_nan_has_diverged(losses, cause_id):
    assert diagnose(losses)["id"] == cause_id


def test_the_ranks_that_mpiexec_kills_after_a_failure_are_not_out_of_memory():
    assert root_cause(["a: rank 5 died from signal 11", "a: rank 0 died from signal 9"]) == ("segfault", 5)
    assert root_cause(["a: rank 5 exited with code 3", "a: rank 0 died from signal 9"]) == ("unknown", 5)
    intel = ["=   RANK 0 PID 7 RUNNING AT a", "=   KILLED BY SIGNAL: 9 (Killed)"]
    assert root_cause(intel, ["=   RANK 1 PID 8 RUNNING AT a", "=   KILLED BY SIGNAL: 11"]) == ("segfault", 1)


def test_the_global_rank_follows_other_prefixes():
    assert root_cause(["trainer/1 [default2]:[rank10]: ValueError: x"]) == ("user_exception", 10)
    assert root_cause(raised("ValueError: x", "[rank2]:[rank10]: ")) == ("user_exception", 10)


@pytest.mark.parametrize(
    ("warning", "cause_id"),
    [
        ("HTTP Error 429 thrown while requesting GET https://huggingface.co/datasets/a/b", "hub_rate_limit"),
        ("'ReadTimeout' thrown while requesting GET https://huggingface.co/datasets/a/b", "hub_access"),
        ("gpu-3:71:90 [2] NCCL WARN NET/OFI Failed to process CQ for rail 0: -5", "ib_transport_error"),
    ],
)
def test_a_warning_with_no_progress_after_it_explains_a_time_out(warning, cause_id):
    assert root_cause(PROGRESS, [warning, TIMEOUT])[0] == cause_id
    assert remedy(cause_id, warning) == "retry"
    assert root_cause([warning], PROGRESS, [TIMEOUT])[0] == "collective_timeout"


def test_an_old_retry_on_a_node_that_prints_no_progress_explains_no_time_out():
    assert (
        root_cause(["HTTP Error 429 thrown while requesting GET https://huggingface.co/a", TIMEOUT])[0]
        == "collective_timeout"
    )


def test_a_caught_exception_is_not_blamed_when_the_first_exit_is_a_time_out():
    assert root_cause(raised("ValueError: x"), [TIMEOUT], ended(0, 134)) == ("collective_timeout", 0)
    assert root_cause(raised(OOM), [TIMEOUT], ended(0, 134))[0] == "cuda_oom"


def test_a_plugin_that_fails_before_nccl_takes_sockets_is_a_fallback():
    assert (
        diagnose(["NCCL WARN NET/OFI OFI fi_getinfo() call failed: No data available", SOCKET])["id"]
        == "socket_fallback"
    )


def test_an_exception_on_the_line_of_a_progress_bar():
    assert root_cause([" 4%|#  | 4/100 [00:03<01:12, 1.3it/s, loss=2.5]KeyError: 'labels'"])[0] == "user_exception"


def test_the_error_inside_a_checkpoint_exception_is_the_cause():
    wrapper = raised("torch.distributed.checkpoint.api.CheckpointException: ranks:dict_keys([0])", "[rank1]: ")
    assert root_cause(wrapper, raised("OSError: [Errno 28] No space left on device", "[rank1]: "))[0] == "disk_full"


def test_an_exception_that_follows_a_kill_is_secondary():
    killed = ["(raylet) 1 Workers (tasks / actors) killed due to memory pressure (OOM)"]
    exception = raised("ray.exceptions.RaySystemError: Failed to create placement group", "[rank0]: ")
    assert root_cause(killed, exception)[0] == "host_oom"
    assert root_cause(exception, killed)[0] == "user_exception"
    assert root_cause(killed, PROGRESS[:2], exception)[0] == "user_exception"


def test_the_kills_that_follow_an_abort_or_ctrl_c_are_not_out_of_memory():
    cancelled = ["slurmstepd: error: *** STEP 7.0 ON a CANCELLED AT 2025-01-01T00:00:00 ***"]
    killed = ["srun: error: a: tasks 0-7: Killed"]
    assert (
        root_cause(["application called MPI_Abort(MPI_COMM_WORLD, 1) - process 0"], cancelled, killed)[0] == "unknown"
    )
    assert root_cause(killed, cancelled)[0] == "host_oom"
    assert root_cause(["[mpiexec@a] Sending Ctrl-C to processes as requested", "=   EXIT CODE: 2"])[0] == "terminated"
