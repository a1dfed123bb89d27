"""A job's checkpoint folders as plain values, for testing the decisions about saves with no disk and no clock."""

from ansible_collections.muster.cluster.plugins.module_utils.checkpoints.assessment import assess
from ansible_collections.muster.cluster.plugins.module_utils.checkpoints.history import History
from ansible_collections.muster.cluster.plugins.module_utils.checkpoints.model import (
    Evidence,
    File,
    FileKind,
    stamps_of,
)
from ansible_collections.muster.cluster.plugins.module_utils.checkpoints.retention import (
    newest_of_each_series,
    retain,
)
from ansible_collections.muster.cluster.plugins.module_utils.checkpoints.selection import by_priority, select

RANKS = {"node-0": 0, "node-1": 1}

# The files of one save in the order of their writing, each with the node rank that writes it.
LAYOUTS = {
    "trainer": [
        (0, "checkpoint-{step}/config.json"),
        (0, "checkpoint-{step}/model.safetensors"),
        (0, "checkpoint-{step}/training_args.bin"),
        (0, "checkpoint-{step}/optimizer.pt"),
        (0, "checkpoint-{step}/rng_state_0.pth"),
        (0, "checkpoint-{step}/trainer_state.json"),
        (1, "checkpoint-{step}/rng_state_1.pth"),
    ],
    "dcp": [(1, "step-{step}/__1_0.distcp"), (0, "step-{step}/__0_0.distcp"), (0, "step-{step}/.metadata")],
    "deepspeed": [
        (0, "global_step{step}/mp_rank_00_model_states.pt"),
        (0, "global_step{step}/zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        (1, "global_step{step}/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        (0, "latest"),
    ],
    "megatron": [
        (0, "iter_{step:07d}/mp_rank_00/model_optim_rng.pt"),
        (1, "iter_{step:07d}/mp_rank_01/model_optim_rng.pt"),
        (0, "latest_checkpointed_iteration.txt"),
    ],
    "lightning": [(0, "lightning_logs/version_0/checkpoints/epoch=0-step={step}.ckpt")],
    "one file": [(0, "ckpt.pt")],
    "numbered files": [(0, "model_{step}.pt"), (0, "optim_{step}.pt")],
    "overwritten set": [(0, "model.pt"), (0, "optimizer.pt"), (0, "meta.json")],
    "overwritten shards": [(0, "shard-0.pt"), (1, "shard-1.pt")],
    "folders of shards": [(0, "step-{step}/rank0.pt"), (1, "step-{step}/rank1.pt")],
}
POINTERS = {"latest": "global_step{step}", "latest_checkpointed_iteration.txt": "{step}"}


class Simulation:
    """Stands in for the scanner and the copier, and calls the real decisions."""

    def __init__(self, marker=None):
        self.files = {}
        self.steps = {}  # by stamp, the step that a file holds; None if it is cut short
        self.history = History("out")
        self.evidence = Evidence(world_size=2, marker=marker, now=1000, running=True)
        self.held = set()

    def write(self, rank, path, step, cut=False, **fields):
        self.evidence.now += 0.05
        old = self.files.get((rank, path))
        is_document = path.endswith((".json", ".txt", ".yaml", ".png")) or path in POINTERS
        file = File(
            path,
            size=(0 if is_document else 500) if cut else 1000,
            mtime_ns=int(self.evidence.now * 1e9),
            kind=FileKind.DOCUMENT if is_document else FileKind.DATA,
            complete=None if path in POINTERS else not cut,
            written=self.evidence.now,
            rewrites=old.rewrites + (self.steps[old.stamp] is not None) if old else 0,
            text=("" if cut else POINTERS[path].format(step=step)) if path in POINTERS else None,
            folder=f"node-{rank}",
        )._replace(**fields)
        self.files[rank, path] = file
        self.steps[file.stamp] = None if cut else step

    def save(self, layout, step, files=None):
        for rank, name in LAYOUTS[layout][:files]:
            self.write(rank, name.format(step=step), step)

    def delete(self, prefix, ranks=(0, 1)):
        self.files = {
            key: file for key, file in self.files.items() if not (key[0] in ranks and key[1].startswith(prefix))
        }

    def train(self):
        for _ in range(3):
            self.evidence.now += 0.5
            self.evidence.progress += (self.evidence.now,)
        self.evidence.first_progress = self.evidence.progress[0]

    def scan(self, copy=True):
        """Judge the folders, and copy the newest saves that are still as they were recorded."""
        assessment = self.assess()
        self.history.update(assessment, self.evidence, RANKS)
        on_disk = {file.stamp for file in self.files.values()}
        for snapshot in newest_of_each_series(self.history.snapshots) if copy else ():
            if stamps_of(snapshot) <= on_disk:
                snapshot.update(parts=[{"rank": 0, "tree": snapshot["id"]}], replicated=True)
                self.held.add(snapshot["id"])
        kept = retain(self.history.snapshots)
        self.history.snapshots = kept.records
        self.held &= {snapshot["id"] for snapshot in kept.everywhere + kept.on_writers}

    def assess(self):
        return assess(self.files.values(), self.history.snapshots, self.evidence)

    def states(self):
        return {judged.save.key: judged.verdict.state.value for judged in self.assess().saves}

    def crash(self, lost=None):
        """End the attempt, perhaps with the loss of a node. Returns the selection for the next one."""
        self.evidence.running = False
        self.scan(copy=False)
        self.history.note_deletions(self.assess(), RANKS)
        return self.select(lost)

    def select(self, lost=None):
        self.files = {key: file for key, file in self.files.items() if key[0] != lost}
        present = [folder for folder, rank in RANKS.items() if rank != lost]
        return select(self.assess(), self.history.snapshots, present, self.held)

    def chosen(self, selection):
        """The snapshot that the job resumes from, or None."""
        found = [
            self.history.record(each.judged, self.evidence, RANKS) if each.judged else each.snapshot
            for each in selection.choices
        ]
        return next(iter(by_priority(found)), None)

    def resumed(self, selection):
        """The steps that the files of the chosen save hold, one for each file."""
        return [self.steps[stamp] for stamp in stamps_of(self.chosen(selection))]
