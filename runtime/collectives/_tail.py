"""The latent MoE tail: three kernels, and three mailboxes that share one generation."""

import math
from collections.abc import Sequence
from typing import Any, Unpack

from .._arguments.tensor import Tensor
from .._bundle import Bundle
from .._errors import DeviceError
from ._groups import Group, whole_number
from ._lamport import EMPTY_WORD, blocks_for, mailbox
from ._operation import Operation, Options, Poller, Step
from ._workspace import Region

LATENT, HIDDEN, MOST_TOKENS = 3584, 7168, 128
_CLUSTER, _MOST_CLUSTERS = 7, 32  # of the first kernel, for each of its two parts
_SENDS, _POLLS = 1, 2
_HOPPER = (9, 0)


class LatentTail(Operation):
    """`rmsnorm(sum(routed)) @ U.T + sum(shared)`, where each rank holds its own rows of U."""

    def __init__(
        self,
        bundle: Bundle,
        group: Group,
        *,
        capacity: int = MOST_TOKENS,
        early_weight: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(bundle, group, capacity, **options)
        whole_number("LatentTail: capacity", capacity, 1, MOST_TOKENS)
        if (device := group._context.device).capability != _HOPPER:
            raise DeviceError(
                f"LatentTail: its projection needs Hopper's WGMMA, which {device} lacks. Use "
                "AllReduce with your framework's norm and GEMM there."
            )
        world, share = group.size, HIDDEN // group.size
        self._open(
            {
                "routed": mailbox(world, capacity, LATENT, EMPTY_WORD),
                "shared": mailbox(world, capacity, share, EMPTY_WORD),
                "columns": mailbox(1, capacity, HIDDEN, EMPTY_WORD),
                "normalised": Region("bf16", (capacity, LATENT)),
                "scattered": Region("bf16", (capacity, share)),
            }
        )
        self._collect, self._project, self._copy = self._on_transport(
            ("tail_collect", {"world": world}),
            ("tail_project", {"world": world, "early_weight": early_weight}),
            ("lamport_copy", {"sources": 1, "sentinel": "word"}),
        )
        self._scratch: dict[int, list[Tensor]] = {}

    def _scratch_for(self, tokens: int) -> list[Tensor]:
        if tokens not in self._scratch:
            wholes = [self._workspace.tensors[name] for name in ("normalised", "scattered")]
            self._scratch[tokens] = [
                Tensor(x.address, x.dtype, (tokens, x.shape[1]), device=x.device) for x in wholes
            ]
        return self._scratch[tokens]

    def __call__(
        self,
        routed: Any,
        shared: Any,
        weight: Any,
        projection: Any,
        out: Any,
        eps: float = 1e-6,
        *,
        stream: Any = None,
    ) -> None:
        tokens = self._tokens("routed", routed, out)
        normalised, scattered = self._scratch_for(tokens)
        boxes, tables = self._workspace.tensors, self._workspace.tables
        parts = {
            "routed": routed,
            "shared": shared,
            "normalised": normalised,
            "scattered": scattered,
        }
        for name in ("routed", "shared"):
            parts |= {f"{name}_mailbox": boxes[name], f"{name}_table": tables[name]}
        to_peers = {"mailbox": boxes["columns"], "table": tables["columns"]}
        collect = self._step(self._collect, **parts, weight=weight, eps=eps)
        project = self._step(
            self._project, a=normalised, b=projection, shared=scattered, **to_peers
        )
        copy = self._step(self._copy, out=out, mailbox=boxes["columns"], ranks=self._group.size)
        self._run([collect, project, copy] if tokens else [collect, copy], out, stream)

    def _in_phases(self, steps: Sequence[Step]) -> Sequence[Step]:
        (kernel, arguments), *rest = steps
        return [*(Step(kernel, arguments | {"steps": half}) for half in (_SENDS, _POLLS)), *rest]

    def _pollers(self) -> list[Poller]:
        # Of the shared part's cluster, only the blocks that span this rank's columns poll.
        blocks = _CLUSTER + math.ceil(_CLUSTER * HIDDEN / (self._group.size * LATENT))
        clusters = min(self.capacity, _MOST_CLUSTERS)
        return [
            Poller(self._collect, clusters * blocks, _CLUSTER, 2 * clusters),
            Poller(self._copy, blocks_for(self.capacity, HIDDEN)),
        ]
