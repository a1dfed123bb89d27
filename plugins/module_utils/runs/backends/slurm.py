"""The Slurm backend on the login node, which sees the nodes' files but not their processes."""

from __future__ import annotations

import math
import time
from pathlib import Path

from ...common.errors import MusterError
from ...common.files import read_json, write_json
from ...common.run_model import BATCH, NodeState, NodeStatus, SupervisorSpec, first_state
from ...slurm import login_shell, queue, secret_transfer
from ...slurm.commands import slurm
from .. import log, state
from .base import NodeBackend

SCRIPT = "job.sbatch"
SPEC_FILE = "orders.json"
ALLOCATION = "allocation.json"

# Variables with these prefixes would override the sbatch file, or describe an allocation that we are called from.
_SLURM_PREFIXES = ("SBATCH_", "SRUN_", "SLURM_")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_DEFAULTS = {"SBATCH_ACCOUNT": "--account", "SBATCH_QOS": "--qos", "SBATCH_RESERVATION": "--reservation"}


class SlurmNodeBackend(NodeBackend):
    def start(self, library: Path, folder: Path, spec: SupervisorSpec) -> None:
        script = (folder / SCRIPT).read_text()
        kept = {*_NEEDED, *(name for name, option in _DEFAULTS.items() if f"#SBATCH {option}" not in script)}
        environment = {
            name: value
            for name, value in login_shell.login_environment().variables.items()
            if name in kept or not (name.startswith(_SLURM_PREFIXES) or name in spec["secrets"])
        }
        login_shell.store(folder, environment)
        environment.update(secret_transfer.seal(spec["secrets"], folder))
        (folder / queue.STOP).unlink(missing_ok=True)
        write_json(folder / SPEC_FILE, {**spec, "token": "", "secrets": {}})
        log_start = log.end(folder)
        try:
            answer = slurm("sbatch", "--parsable", SCRIPT, cwd=folder, env=environment)
        except MusterError as error:
            (folder / secret_transfer.PAD).unlink(missing_ok=True)
            raise MusterError(f"Slurm refused {folder / SCRIPT}: {error}") from None
        job_id = answer.split()[-1].partition(";")[0]
        state.save(folder, first_state({**spec, "slurm_job": job_id}, log_start))

    def status(self, folder: Path, node_state: NodeState, fresh: bool) -> NodeStatus:
        run_id = node_state["run"]["id"]
        job = queue.read_job(folder.parent / BATCH, str(node_state["slurm_job"]), run_id, fresh)
        active = queue.is_active(job)
        node_state = state.load(folder) or node_state  # it may have ended while Slurm answered
        members = []
        allocation = read_json(folder / ALLOCATION)
        if allocation and allocation["run"] == run_id:
            node_state["run"]["nodes"] = allocation["nodes"]
            for node in allocation["nodes"]:
                member = state.load(folder.parent / node)
                if member and member["run"]["id"] == run_id:
                    members.append(
                        state.status_from_files(folder.parent / node, member, active and not member["ending"], job)
                    )
        head = next((member["state"] for member in members if member["state"]["summary"]), node_state)
        return {**state.status_from_files(folder, node_state, active and not head["ending"], job), "members": members}

    def stop(self, folder: Path, status: NodeStatus) -> None:
        job, members = status["slurm"], status["members"]
        if job and queue.is_active(job):
            can_save = any(member["supervised"] and member["state"]["summary"] for member in members)
            # Once the workers have exited, only the copy of their checkpoint is left, and that is never cut short.
            saved = all(member["state"]["exit_code"] is not None for member in members)
            queue.stop(folder, job, can_save, math.inf if saved else status["state"]["limits"]["save_grace"] + 30)

    def poll_interval(self, waited: float) -> float:
        return 0.25

    def wait_for_result(self, folder: Path, timeout: float) -> None:
        """Slurm says only a moment after the supervisors' end whether it caused that."""
        deadline = time.monotonic() + min(timeout, 5)
        while time.monotonic() < deadline and (node_state := state.load(folder)):
            status = self.status(folder, node_state, fresh=True)
            if status["supervised"] or not (status["slurm"] and queue.is_active(status["slurm"])):
                return
            time.sleep(0.3)
