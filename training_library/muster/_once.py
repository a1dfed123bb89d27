"""Run a function once per node.

The workers wait in the rendezvous store and not in a collective. A download may outlast NCCL's time-out, a barrier
cannot say that it failed, and a script may need its data before it has a process group.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ._world import local_rank, node, rank, world_size

_MAX_WAIT = timedelta(days=1)
_DONE = "done"

_running = False


def once_per_node(function: Callable[..., Any] | None = None, *, shared: bool = False) -> Callable[..., Any]:
    """Decorate a function that every worker calls and each node's first worker runs.

    No call returns until all nodes have finished, and if one fails, all raise. Workers that did not run it get None.
    With `shared`, node 0 finishes before the others begin, for a folder that the nodes may have in common.
    """
    if function is None:
        return functools.partial(once_per_node, shared=shared)

    @functools.wraps(function)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        if _running or world_size() == 1:  # the others are waiting for the outer call, and will not come to this one
            return function(*args, **kwargs)
        name, work = getattr(function, "__name__", repr(function)), functools.partial(function, *args, **kwargs)
        first = shared and rank() == 0
        early = _together(name, work if first else None) if shared else None
        late = _together(name, work if local_rank() == 0 and not first else None)
        return early if first else late

    return decorated


def _together(name: str, work: Callable[[], Any] | None) -> Any:
    """Do `work`, if any, then wait until all workers have done theirs or one has failed."""
    global _running
    store = _store()
    # Counted in the store, which outlives a process when torchrun's workers run one script after another.
    call = store.add(f"calls/{rank()}", 1)
    try:
        _running = True
        result = work() if work else None
    except BaseException:
        # The error's own text stays here. In the other nodes' logs it would get them blamed for it.
        store.compare_set(f"{call}/outcome", "", f"rank {rank()} on {node()}")
        raise
    finally:
        _running = False
    try:
        outcome = _outcome(store, call)
    except RuntimeError as error:
        raise RuntimeError(f"Waited for another worker to run {name}(), and lost touch: {error}") from None
    if outcome != _DONE:
        raise RuntimeError(f"Waited for another worker to run {name}(), which failed. See the error of {outcome}.")
    return result


def _outcome(store: Any, call: int) -> str:
    if store.add(f"{call}/finished", 1) == world_size():
        store.set(f"{call}/outcome", _DONE)
    store.wait([f"{call}/outcome"], _MAX_WAIT)
    outcome = store.get(f"{call}/outcome").decode()
    if outcome == _DONE:
        # Without torchrun the store lives in rank 0, which must not exit before the others have read it.
        if rank() == 0:
            store.wait([f"{call}/read/{other}" for other in range(1, world_size())], _MAX_WAIT)
        else:
            store.set(f"{call}/read/{rank()}", _DONE)
    return outcome


@functools.cache
def _store() -> Any:
    import torch.distributed as dist

    store, __, __ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"muster/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
