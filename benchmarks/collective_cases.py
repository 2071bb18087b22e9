"""Each collective on W simulated ranks, and the same mathematics in vectorised torch.

A torch function takes one rank's own tensors, or all ranks' stacked, and then the shared ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.gpu_timing import random
from runtime import collectives

HIDDEN, LATENT, ROUTES, HEADS, HEAD_DIM = 7168, 3584, 8, 16, 512
LATENT_HEAD_DIM = 576  # of a query, and of a row of the KV cache


@dataclass(frozen=True)
class Case:
    kind: Any
    options: dict[str, Any]
    arguments: dict[str, Any]  # ours; a list has an item for each rank
    # Each phase is a function, and its arguments: those stacked by rank, and those shared.
    phases: list[tuple[Callable[..., None], list[Any], list[Any]]]
    result: Any  # torch's `out`, stacked by rank

    def of_rank(self, rank: int) -> dict[str, Any]:
        return {k: v[rank] if isinstance(v, list) else v for k, v in self.arguments.items()}


def _norm(values: Any, weight: Any) -> Any:
    values = values.float()
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + 1e-6) * weight


def _send(box: Any, x: Any) -> None:
    box.copy_(x)


def _finalize(box: Any, rows: Any, indices: Any, weights: Any) -> None:
    picked = rows.gather(
        -2, indices.clamp(min=0).flatten(-2)[..., None].expand(*rows.shape[:-2], -1, HIDDEN)
    )
    terms = picked.unflatten(-2, indices.shape[-2:]).float() * weights[..., None]
    box.copy_(terms.where(indices[..., None] >= 0, 0).sum(-2))


def _add_and_norm(out: Any, total: Any, residual: Any, boxes: Any, weight: Any) -> None:
    values = (boxes.float().sum(0) + residual).bfloat16()
    total.copy_(values)
    out.copy_(_norm(values, weight))


def norm(world: int, m: int, routed: bool = False) -> Case:
    x, boxes, out, total, *ours = (random(world, m, HIDDEN) for _ in range(6))
    residual, weight = random(m, HIDDEN).repeat(world, 1, 1), random(HIDDEN)
    first: Any = (_send, [boxes, x], [])
    parts: list[Any] = list(x)
    if routed:
        rows, weights = random(world, m * ROUTES, HIDDEN), random(world, m, ROUTES)
        indices = torch.randint(-1, m * ROUTES, (world, m, ROUTES), device="cuda")
        first = (_finalize, [boxes, rows, indices, weights], [])
        parts = list(map(collectives.Routed, rows, indices.int(), weights))
    given = {"x": parts, "weight": weight, "residual": list(residual)}
    given |= {"out": list(ours[0]), "residual_out": list(ours[1])}
    phases = [first, (_add_and_norm, [out, total, residual], [boxes, weight])]
    return Case(collectives.AllReduceNorm, {"hidden": HIDDEN}, given, phases, out)


def _mix(out: Any, mixed: Any, streams: Any, boxes: Any, weight: Any, *coefficients: Any) -> None:
    post, comb, pre = (part[..., None] for part in coefficients)
    values = boxes.float().sum(0).bfloat16()[:, None] * post
    values = (values + (streams.unsqueeze(-2) * comb).sum(-3)).bfloat16()
    mixed.copy_(values)
    out.copy_(_norm((values * pre).sum(-2).bfloat16(), weight))


def mix(world: int, m: int) -> Case:
    x, boxes, out, ours = (random(world, m, HIDDEN) for _ in range(4))
    streams, mixed, our_streams = (random(world, m, 4, HIDDEN) for _ in range(3))
    shapes = {"post": (m, 4), "comb": (m, 4, 4), "pre": (m, 4)}
    shared = {"weight": random(HIDDEN)}
    shared |= {name: random(*shape, dtype=torch.float32) for name, shape in shapes.items()}
    given = {
        "x": list(x),
        "out": list(ours),
        "streams": list(streams),
        "streams_out": list(our_streams),
    }
    phases: Any = [
        (_send, [boxes, x], []),
        (_mix, [out, mixed, streams], [boxes, *shared.values()]),
    ]
    return Case(collectives.AllReduceMix, {"hidden": HIDDEN}, given | shared, phases, out)


def _send_two(box: Any, other_box: Any, x: Any, other: Any) -> None:
    box.copy_(x)
    other_box.copy_(other)


def _project(columns: Any, projection: Any, shared: Any, routed: Any, weight: Any) -> None:
    z = _norm(routed.float().sum(0).bfloat16(), weight).bfloat16()
    columns.copy_(z @ projection.mT + shared.float().sum(-3).bfloat16())


def _join(out: Any, columns: Any) -> None:
    out.copy_(columns.transpose(0, 1).flatten(1))


def tail(world: int, m: int) -> Case:
    routed, routed_box = (random(world, m, LATENT) for _ in range(2))
    shared, shared_box, out, ours = (random(world, m, HIDDEN) for _ in range(4))
    weight, projection = random(LATENT), random(world, HIDDEN // world, LATENT) / 64
    columns = random(world, m, HIDDEN // world)
    by_owner = shared_box.unflatten(2, (world, -1)).permute(2, 0, 1, 3)
    phases: Any = [
        (_send_two, [routed_box, shared_box, routed, shared], []),
        (_project, [columns, projection, by_owner], [routed_box, weight]),
        (_join, [out], [columns]),
    ]
    given = {"routed": list(routed), "shared": list(shared), "projection": list(projection)}
    return Case(
        collectives.LatentTail, {}, given | {"weight": weight, "out": list(ours)}, phases, out
    )


def _merge(out: Any, parts: Any, levels: Any) -> None:
    weights = levels.nan_to_num(*[-torch.inf] * 3).softmax(-3).nan_to_num(0)[..., None]
    out.copy_((weights * parts).where(weights != 0, 0).sum(-4))


def merge(world: int, m: int) -> Case:
    x, box = (random(world, m, world * HEADS, HEAD_DIM) for _ in range(2))
    lse, lse_box = (random(world, m, world * HEADS, dtype=torch.float32) for _ in range(2))
    out, ours = (random(world, m, HEADS, HEAD_DIM) for _ in range(2))
    by_owner = [whole.unflatten(2, (world, HEADS)).movedim(2, 0) for whole in (box, lse_box)]
    phases: Any = [(_send_two, [box, lse_box, x, lse], []), (_merge, [out, *by_owner], [])]
    given = {"x": list(x), "lse": list(lse), "out": list(ours)}
    options = {"heads": HEADS, "head_dim": HEAD_DIM}
    return Case(collectives.AttentionMerge, options, given, phases, out)


def _plain(kind: Any, options: dict[str, Any], x: Any, combine: Callable[[Any], Any]) -> Case:
    """`combine` makes the result from all ranks' stacked `x`."""
    box, (out, ours) = torch.empty_like(x), random(2, len(x), *combine(x).shape)
    phases: Any = [
        (_send, [box, x], []),
        (lambda out, boxes: out.copy_(combine(boxes)), [out], [box]),
    ]
    return Case(kind, options, {"x": list(x), "out": list(ours)}, phases, out)


def _side_by_side(parts: Any) -> Any:
    return parts.transpose(0, 1).flatten(1, 2)


def all_gather(world: int, m: int) -> Case:
    x = random(world, m, HIDDEN // world)
    return _plain(collectives.AllGather, {"hidden": HIDDEN}, x, _side_by_side)


def all_reduce(world: int, m: int) -> Case:
    x = random(world, m, HIDDEN)
    return _plain(collectives.AllReduce, {"hidden": HIDDEN}, x, lambda parts: parts.float().sum(0))


def query_gather(world: int, m: int) -> Case:
    x, options = random(world, m, HEADS, LATENT_HEAD_DIM), {"head_dim": LATENT_HEAD_DIM}
    return _plain(collectives.QueryGather, options | {"heads": HEADS}, x, _side_by_side)


def kv_gather(world: int, m: int) -> Case:
    x, options = random(world, m, LATENT_HEAD_DIM), {"width": LATENT_HEAD_DIM}
    return _plain(collectives.KVGather, options, x, lambda parts: parts.flatten(0, 1))


CASES: dict[str, Callable[[int, int], Case]] = {
    "all-gather": all_gather,
    "all-reduce": all_reduce,
    "residual + RMSNorm": norm,
    "finalize + RMSNorm": lambda world, m: norm(world, m, routed=True),
    "hyper-connection": mix,
    "latent tail": tail,
    "query gather": query_gather,
    "KV gather": kv_gather,
    "attention merge": merge,
}
