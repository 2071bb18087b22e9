"""Low-latency collectives: one class for each operation, which owns its workspace."""

from ._exchange import AttentionMerge, KVGather, QueryGather
from ._groups import AddressGroup, TorchGroup
from ._lamport import AllGather, AllReduce, AllReduceMix, AllReduceNorm, Routed
from ._simulation import SimulatedGroup
from ._tail import LatentTail
from ._workspace import MissingRankError

__all__ = [
    "AddressGroup",
    "AllGather",
    "AllReduce",
    "AllReduceMix",
    "AllReduceNorm",
    "AttentionMerge",
    "KVGather",
    "LatentTail",
    "MissingRankError",
    "QueryGather",
    "Routed",
    "SimulatedGroup",
    "TorchGroup",
]
