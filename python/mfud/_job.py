"""What the launcher and the scheduler say about this process."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

_LABEL_BYTES = 256

# The innermost launcher comes first: torchrun under srun sees both sets.
_RANK_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]
_JOB_VARIABLES = [
    ("SLURM_JOB_NAME", "SLURM_JOB_ID"),
    ("PBS_JOBNAME", "PBS_JOBID"),
    ("LSB_JOBNAME", "LSB_JOBID"),
]


def disabled() -> bool:
    return os.environ.get("MFUD_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


def is_off(variable: str) -> bool:
    """For a feature that is on unless this variable says otherwise."""
    return os.environ.get(variable, "").strip().lower() in ("0", "false", "no", "off")


def number(*variables: str) -> int | None:
    """The value of the first of these variables that holds a whole number."""
    values = (os.environ.get(name, "").strip() for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)


def local_rank() -> int | None:
    return number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def started_jax() -> Any:
    """JAX, if the script has started its backends. Asking for devices any earlier would start them."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return sys.modules["jax"] if getattr(bridge, "_backends", None) else None


def rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    jax = started_jax()
    if jax and jax.process_count() > 1:
        return jax.process_index(), jax.process_count()
    for names in _RANK_VARIABLES:
        rank, world_size = map(number, names)
        if rank is not None and world_size is not None and rank < world_size:
            return rank, world_size
    return 0, 1


def run_name() -> str:
    if name := os.environ.get("MFUD_RUN"):
        return name
    for job_name, job_id in _JOB_VARIABLES:
        if os.environ.get(job_id):
            # A long name must not push the id, which tells jobs apart, out of the label.
            return f"{label(os.environ.get(job_name) or _script(), _LABEL_BYTES // 2)}-{os.environ[job_id]}"
    return _script()


def _script() -> str:
    path = Path(sys.argv[0] if getattr(sys, "argv", None) else "")
    name = path.parent.name if path.stem == "__main__" else path.stem
    return "python" if name in ("", "-", "-c", "-m") else name


def label(text: object, most_bytes: int = _LABEL_BYTES) -> str:
    """`text` as the daemon accepts it for a label: valid UTF-8, and short enough."""
    return str(text).encode(errors="replace")[:most_bytes].decode(errors="ignore")
