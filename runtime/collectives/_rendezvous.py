"""Gets symmetric memory from torch, round two faults of torch's.

Its pool can give the ranks blocks of different ages (pytorch#190977), so ours are not pooled. And
it numbers a rendezvous by a count of the whole process (pytorch#196082): ranks whose counts differ,
as after one on a subgroup, wait for keys of the store that nobody will set.
"""

import contextlib
import datetime
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._errors import CallError

# The last release that is known to count by process. For a later one there is only the deadline.
_LAST_TO_COUNT_BY_PROCESS = (2, 13)
_DEADLINE = datetime.timedelta(seconds=30)  # for each step, once all ranks have come
_REMEDY = (
    "torch cannot share memory between ranks that have done so a different number of times "
    "(pytorch#196082). Make the operations of larger groups first, or the same number on each "
    "subgroup, and count any other use of torch's symmetric memory too."
)


@dataclass
class _History:
    """This process's part in torch's count, as far as we know it."""

    count: int = 0
    timed_out: bool = False


_history = _History()


def _release(torch: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def _refuse_unless_in_step(torch: Any, group: Any) -> None:
    """All ranks decide alike. It is also the barrier that the deadline counts from."""
    found: list[Any] = [None] * group.size()
    with torch.inference_mode(False):  # gloo's threads may not write to an inference tensor.
        torch.distributed.all_gather_object(found, (_history.count, _history.timed_out), group)
    counts, timed_out = zip(*found, strict=True)
    if any(timed_out):  # The keys that it left would be taken for a peer's.
        raise CallError(
            f"TorchGroup: an earlier rendezvous timed out, so start the processes again. {_REMEDY}"
        )
    if len(set(counts)) > 1 and _release(torch) <= _LAST_TO_COUNT_BY_PROCESS:
        raise CallError(
            "TorchGroup: expected every rank to have made the same number of operations, in all "
            f"its groups, got {list(counts)}. {_REMEDY}"
        )


@contextlib.contextmanager
def _deadline(torch: Any, group: Any) -> Iterator[None]:
    """For the counts that we cannot see: other libraries use torch's symmetric memory too."""
    store = torch.distributed.distributed_c10d._get_process_group_store(group)
    usual = store.timeout
    store.set_timeout(_DEADLINE)
    try:
        yield
    except RuntimeError as error:
        # Each kind of store has its own class of error, and its own spelling.
        if "timeout" not in str(error).lower() and "timed out" not in str(error).lower():
            raise
        _history.timed_out = True
        raise CallError(
            f"TorchGroup: all ranks came, but torch's rendezvous did not end in "
            f"{_DEADLINE.total_seconds():g} seconds. {_REMEDY}"
        ) from error
    finally:
        store.set_timeout(usual)


def share_new_block(torch: Any, group: Any, ordinal: int, size: int) -> tuple[Any, Any]:
    """All ranks call it. It gives this rank's buffer, and torch's handle to everyone's."""
    symmetric: Any = importlib.import_module("torch.distributed._symmetric_memory")
    if _release(torch) < (2, 11):
        symmetric.enable_symm_mem_for_group(group.group_name)
    device = torch.device("cuda", ordinal)
    buffer = symmetric._SymmetricMemory.empty_strided_p2p((size,), (1,), torch.uint8, device)
    _refuse_unless_in_step(torch, group)
    _history.count += 1
    with _deadline(torch, group):
        return buffer, symmetric.rendezvous(buffer, group)
