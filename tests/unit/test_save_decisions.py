"""Which save is whole, which one a job resumes from, and which copies are kept."""

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.checkpoints.model import FileKind
from ansible_collections.muster.cluster.plugins.module_utils.checkpoints.retention import newest_save, retain
from hypothesis import given, settings
from hypothesis import strategies as st
from support.save_simulation import LAYOUTS, POINTERS, Simulation

KNOWN = ["trainer", "dcp", "deepspeed", "megatron", "lightning"]


def whole(layout, step):
    return [step for _, name in LAYOUTS[layout] if name not in POINTERS]


def after_saves(layout, *steps):
    job = Simulation()
    for step in steps:
        job.train()
        job.save(layout, step)
        job.train()
        job.scan()
    return job


def discarded(selection):
    return {file.path for discard in selection.discards for file in discard.files}


@pytest.mark.parametrize("layout", LAYOUTS)
@given(data=st.data())
@settings(max_examples=40)
def test_a_death_at_any_write_resumes_from_the_newest_whole_save(layout, data):
    job = after_saves(layout, 100)
    job.write(0, "loss.txt", 0, kind=FileKind.LOG)
    writes = [(rank, name, cut) for rank, name in LAYOUTS[layout] for cut in (True, False)]
    finished = data.draw(st.integers(1, 3), "saves before the last") * 100
    for step in range(200, finished + 200, 100):
        is_last = step > finished
        count = data.draw(st.integers(0, len(writes)), "writes before the death") if is_last else len(writes)
        for rank, name, cut in writes[:count]:
            job.write(rank, name.format(step=step), step, cut)
            if data.draw(st.booleans(), "a pause with a scan"):
                job.evidence.now += 5
                job.scan()
        if not is_last:
            job.train()
            job.scan()
    selection = job.crash()
    assert job.resumed(selection) == whole(layout, step if count == len(writes) else finished)
    assert all(job.steps[file.stamp] in (None, step) for each in selection.discards for file in each.files)
    assert not selection.lost


@pytest.mark.parametrize("layout", LAYOUTS)
@given(lost=st.integers(0, 1), data=st.data())
def test_the_loss_of_a_node_never_leaves_a_mixed_or_partial_save(layout, lost, data):
    job = after_saves(layout, 100, 200)
    job.save(layout, 300, files=data.draw(st.integers(0, len(LAYOUTS[layout]))))
    assert job.resumed(job.crash(lost)) in (whole(layout, 200), whole(layout, 300))


@pytest.mark.parametrize("layout", KNOWN)
def test_a_known_layout_is_whole_by_its_last_file_alone(layout):
    job = Simulation()
    job.save(layout, 100)
    assert list(job.states().values()) == ["whole"]


@pytest.mark.parametrize("layout", KNOWN)
@given(data=st.data())
def test_an_unfinished_first_save_of_a_known_layout_is_not_resumed_from(layout, data):
    job = Simulation()
    count = data.draw(st.integers(0, len(LAYOUTS[layout]) - 1))
    job.save(layout, 100, files=count)
    rank, name = LAYOUTS[layout][count]
    job.write(rank, name.format(step=100), 100, cut=True)
    assert job.resumed(job.crash()) == []


@pytest.mark.parametrize("earlier", [(), (100,)])
def test_a_folder_with_only_the_temporary_file_of_safetensors_is_set_aside(earlier):
    job = after_saves("trainer", *earlier)
    job.write(0, "checkpoint-200/.tmpAb3xQz", 200, cut=True)
    (discard,) = job.crash().discards
    assert [discard.folder_of(file) for file in discard.files] == ["checkpoint-200"]


def test_silence_proves_nothing_but_further_training_does():
    job = Simulation()
    job.write(0, "model.pt", 100)
    job.evidence.now += 600
    assert job.states() == {"": "unproven"}
    job.train()
    assert job.states() == {"": "whole"}


def test_an_open_file_is_not_whole_although_the_job_trains():
    job = Simulation()
    job.write(0, "step-1/model.pt", 1, open=True)
    job.train()
    assert job.states() == {"step-1": "torn"}


def test_the_script_s_word_outranks_a_layout_and_counts_only_for_the_version_before_it():
    job = Simulation()
    job.save("dcp", 100, files=2)
    job.evidence.declared["step-100"] = job.evidence.now
    assert job.states() == {"step-100": "whole"}
    job.evidence.now += 1
    job.save("dcp", 100, files=1)
    assert job.states() == {"step-100": "torn"}


def test_a_marker_of_the_previous_version_proves_nothing():
    job = Simulation(marker="DONE")
    job.write(0, "model.pt", 100)
    job.write(0, "DONE", 100, kind=FileKind.DOCUMENT, complete=None)
    job.scan()
    assert job.states() == {"": "whole"}
    job.write(0, "model.pt", 200)
    assert job.resumed(job.crash()) == [100, 100]


def test_an_unproven_save_stays():
    job = Simulation()
    job.write(0, "state.bin", 100, complete=None)
    selection = job.crash()
    assert (job.resumed(selection), discarded(selection)) == ([100], set())


def test_a_report_written_between_saves_is_no_part_of_either():
    job = after_saves("overwritten set", 100)
    job.write(0, "results.json", 150)
    job.train()
    job.scan()
    job.save("overwritten set", 200, files=1)
    selection = job.crash()
    assert (job.resumed(selection), discarded(selection)) == ([100] * 3, {"model.pt"})


@pytest.mark.parametrize("ranks", [(0,), (0, 1)])
def test_a_deleted_save_is_not_brought_back(ranks):
    job = after_saves("trainer", 100, 200)
    job.crash()
    job.delete("checkpoint-200", ranks)
    selection = job.select()
    assert (job.resumed(selection), selection.lost) == (whole("trainer", 100), [])


def test_a_save_that_the_job_deleted_before_it_finished_the_next_is_better_than_zero():
    job = after_saves("dcp", 100)
    job.delete("step-100")
    job.save("dcp", 200, files=1)
    assert job.resumed(job.crash()) == whole("dcp", 100)


def test_a_whole_save_without_a_copy_is_lost_with_its_node():
    job = after_saves("folders of shards", 100)
    job.held.clear()
    selection = job.crash(lost=1)
    assert (selection.choices, [each["key"] for each in selection.lost]) == ([], ["step-100"])


SIDE_FILES = [
    "samples/sample_{step}.png",
    "samples/step_{step}/0.png",
    "preds_epoch{step}.json",
    "val_preds_{step}.npz",
    "val_preds.npy",
    "eval/{step}.pkl",
    "predictions.pt",
    "tokenizer.pkl",
    "tokenizer.model",
    "cache/train.bin",
]


@pytest.mark.parametrize("name", SIDE_FILES)
@pytest.mark.parametrize("layout", [None, "one file", "numbered files"])
def test_samples_predictions_and_inputs_are_never_resumed_from_or_set_aside(layout, name):
    job = Simulation()
    for step in (100, 200, 250):
        job.train()
        if layout and step != 250:
            job.save(layout, step)
        if ("token" not in name and "cache" not in name) or step == 100:
            job.write(0, name.format(step=step), 0)
        job.train()
        job.scan()
    selection = job.crash()
    assert [step for step in job.resumed(selection) if step] == (whole(layout, 200) if layout else [])
    assert bool(selection.choices) == bool(layout) and not selection.discards
    assert not layout or job.chosen(selection)["path"] == {"one file": "ckpt.pt", "numbered files": ""}[layout]


def test_an_array_is_a_save_if_it_is_written_in_training_and_any_file_is_if_the_script_says_so():
    job = Simulation()
    job.write(0, "scaler.pkl", 0)
    job.train()
    assert job.states() == {}
    job.write(0, "w.npy", 100)
    job.train()
    assert job.resumed(job.crash()) == [100]
    job = Simulation()
    job.write(0, "results.pkl", 100)
    job.evidence.declared["results.pkl"] = job.evidence.now
    job.scan()
    job.evidence.declared.clear()
    assert job.resumed(job.crash()) == [100]


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ("2026-01-02_09-03-05/config.yaml 2026-01-02_09-03-05/net.pt", "2026-01-02_09-03-05/net.pt"),
        ("run/args.yaml run/last.pth.tar run/checkpoint-0.pth.tar", "run/last.pth.tar"),
        ("final/config.json final/model.safetensors", "final"),
        ("step-10/model.pt", "step-10"),
        ("model.pt optimizer.pt", ""),
    ],
)
def test_the_path_is_what_a_script_would_load(files, path):
    job = Simulation()
    for name in files.split():
        job.write(0, name, 100)
    assert job.chosen(job.crash())["path"] == path


def test_a_file_that_the_user_copied_in_does_not_outrank_the_job_s_later_saves():
    job = Simulation()
    job.write(0, "pretrained_1000.pt", 1000, written=None)
    job.scan()
    job.save("numbered files", 100)
    selection = job.crash()
    assert (job.resumed(selection), discarded(selection)) == ([100, 100], set())


@pytest.mark.parametrize(
    "names",
    [
        "epoch0_step400.pt epoch0_step1200.pt epoch1_step400.pt epoch1_step800.pt",
        "stage1/step_1600/model.pt stage2/step_2/model.pt stage2/step_800/model.pt",
        "step_1200.pt epoch_1.pt",
        "step_1200/model.pt epoch_1/model.pt",
        "gpt_lr3e-4_steps5000/ckpt_10.pt gpt_lr3e-4_steps5000/ckpt_20.pt",
        "resnet_ep100/ckpt_10.pt resnet_ep100/ckpt_20.pt",
        "distill_temp_2.0/last.pt",
        "draft_model/last.pt",
    ],
)
def test_the_save_that_was_written_last_is_resumed_from(names):
    job = Simulation()
    for number, name in enumerate(names.split()):
        job.write(0, name, number)
        job.train()
        job.scan()
    selection = job.crash()
    assert (job.resumed(selection), selection.discards) == ([number], [])


def test_a_rollback_through_the_pointer_holds_in_later_attempts():
    job = after_saves("deepspeed", 100, 200, 300)
    job.write(0, "latest", 100)
    assert job.resumed(job.crash()) == whole("deepspeed", 100)
    job.evidence.running = True
    job.save("deepspeed", 200)
    assert job.resumed(job.crash()) == whole("deepspeed", 200)


def test_a_save_in_a_folder_with_a_step_gets_copies_once_it_is_overwritten():
    job = Simulation()
    for step in (1, 2):
        job.write(0, "iter5000/last.pt", step)
        job.train()
        job.scan()
    assert job.chosen(job.crash())["overwritten"]


def test_saves_that_a_user_copied_in_any_order_go_by_their_steps():
    job = Simulation()
    for step in (10, 9):
        job.write(0, f"epoch={step}-step={step}00.ckpt", step, written=None)
    assert job.resumed(job.crash()) == [10]


@pytest.mark.parametrize("trains_on", [False, True])
def test_a_first_save_that_was_cut_short_does_not_set_the_standard(trains_on):
    job = Simulation()
    job.write(0, "checkpoint_0/model.safetensors", 10)
    job.evidence.now += 5
    job.scan()
    for name in ("model.safetensors", "optimizer.bin"):
        job.write(0, f"checkpoint_1/{name}", 20)
    job.train()
    job.scan()
    job.write(0, "checkpoint_2/model.safetensors", 30)
    if trains_on:
        job.train()
    assert job.resumed(job.crash()) == [20, 20]


def test_the_last_model_is_resumed_from_and_not_the_best():
    job = Simulation()
    job.write(0, "last.pt", 200)
    job.write(0, "best.pt", 100)
    assert job.resumed(job.crash()) == [200]


@given(
    st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), min_size=1, max_size=12),
    st.sampled_from(["dcp", "one file"]),
)
def test_pruning_keeps_the_newest_whole_copy_and_is_bounded(flags, layout):
    (template,) = after_saves(layout, 100).history.snapshots
    snapshots = [
        template | {"id": str(number), "number": number, "whole": is_whole, "replicated": copied and replicated}
        | {"parts": template["parts"] if copied else []}
        for number, (is_whole, copied, replicated) in enumerate(flags)
    ]  # fmt: skip
    kept = retain(snapshots)
    for needs in (("parts",), ("parts", "whole"), ("whole", "replicated")):
        for newest in [each for each in snapshots if all(each[key] for key in needs)][-1:]:
            assert newest in kept.everywhere and newest in kept.records
    assert len(kept.everywhere) <= 4 and len(kept.on_writers) <= (layout == "one file")
    assert retain(kept.records).everywhere == kept.everywhere
    assert newest_save(kept.records) == newest_save(snapshots)
