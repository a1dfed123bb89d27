"""On the login node: hand a job that is in place to Slurm."""

from __future__ import annotations

import os
from pathlib import Path

from ..common.errors import MusterError
from ..common.files import write_json
from ..common.run_model import SupervisorSpec, first_state
from ..runs import log, state
from ..slurm import queue, sealing
from ..slurm.commands import slurm

SCRIPT = "job.sbatch"
SPEC_FILE = "orders.json"

# Others that start like these would override the sbatch file, or describe an allocation that we are called from.
_SLURM_PREFIXES = ("SBATCH_", "SRUN_", "SLURM_")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_DEFAULTS = {"SBATCH_ACCOUNT": "--account", "SBATCH_QOS": "--qos", "SBATCH_RESERVATION": "--reservation"}


def submit(folder: Path, spec: SupervisorSpec) -> None:
    script = (folder / SCRIPT).read_text()
    kept = {*_NEEDED, *(name for name, option in _DEFAULTS.items() if f"#SBATCH {option}" not in script)}
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in kept or not (name.startswith(_SLURM_PREFIXES) or name in spec["secrets"])
    }
    environment.update(sealing.seal(spec["secrets"], folder))
    (folder / queue.STOP).unlink(missing_ok=True)
    write_json(folder / SPEC_FILE, {**spec, "token": "", "secrets": {}})
    log_start = log.end(folder)
    try:
        answer = slurm("sbatch", "--parsable", SCRIPT, cwd=folder, env=environment)
    except MusterError as error:
        (folder / sealing.PAD).unlink(missing_ok=True)
        raise MusterError(f"Slurm refused {folder / SCRIPT}: {error}") from None
    job_id = answer.split()[-1].partition(";")[0]
    state.save(folder, first_state({**spec, "slurm_job": job_id}, log_start))
