"""Each collective with random arguments for all its ranks, and the check of a rank's outputs.

Arguments are as a SimulatedGroup takes them: a list has an item for each rank.
"""

import functools
import math

import torch

from runtime import collectives
from tests.gpu.support import assert_within, integers, poisoned, random

EPS = 1e-2
OUTPUTS = ("out", "residual_out", "streams_out")


def each(world, make, *shape, **options):
    return [make(*shape, **options) for _ in range(world)]


def for_rank(arguments, rank):
    return {k: v[rank] if isinstance(v, list) else v for k, v in arguments.items()}


def outputs_of(arguments):
    return [tensor for name in OUTPUTS for tensor in arguments.get(name, [])]


def assert_same_bits(actual, expected):
    """Any NaN stands for any other."""
    same = (actual.view(torch.int16) == expected.view(torch.int16)) | (
        actual.isnan() & expected.isnan()
    )
    assert same.all(), f"{(~same).sum().item()} of {same.numel()} elements differ"


def contribution(x):
    if isinstance(x, collectives.Routed):
        total = torch.zeros(len(x.indices), x.rows.shape[1], device="cuda")
        for index, weight in zip(x.indices.T, x.weights.float().T * x.scale, strict=True):
            kept = (index >= 0)[:, None]
            term = weight.double()[:, None] * x.rows[index.clamp(min=0)].double()
            total = torch.where(kept, (total + term).float(), total)  # rounded once, as by FMA
        x = (total if x.shared is None else total + x.shared).bfloat16()
    return x.where(x != 0, 0)


def rank_ordered_sum(parts):
    return functools.reduce(torch.add, [contribution(part).float() for part in parts])


def assert_normalised(out, values, gain, slack=0.0):
    """Within 2 ULP of bf16."""
    values = values.double()
    exact = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + EPS) * gain.double()
    ulp = 2.0 ** (exact.abs().log2().floor() - 7)
    assert ((out.double() - exact).abs() <= 2 * ulp + slack).all()


class Gathered:
    kind, equal_on_all_ranks = collectives.AllGather, True

    def __init__(self, hidden=7168):
        self.hidden, self.options = hidden, {"hidden": hidden}

    def arguments(self, world, m):
        x = each(world, random, m, self.hidden // world)
        return {"x": x, "out": each(world, poisoned, m, self.hidden)}

    def check(self, given, rank):
        expected = contribution(torch.cat(given["x"], 1))
        assert torch.equal(given["out"][rank].view(torch.int16), expected.view(torch.int16))


class Summed(Gathered):
    kind = collectives.AllReduce

    def arguments(self, world, m):
        x = each(world, random, m, self.hidden)
        if world > 2:  # Only the ranks' own order gives 0 here.
            x[0][:, 0], x[1][:, 0], x[2][:, 0] = 2.0**24, 1, -(2.0**24)
        return {"x": x, "out": each(world, poisoned, m, self.hidden)}

    def check(self, given, rank):
        assert_same_bits(given["out"][rank], rank_ordered_sum(given["x"]).bfloat16())


class Normed(Summed):
    kind = collectives.AllReduceNorm

    def arguments(self, world, m):
        return super().arguments(world, m) | {
            "weight": random(self.hidden),
            "residual": random(m, self.hidden),
            "residual_out": each(world, poisoned, m, self.hidden),
            "eps": EPS,
            "weight_offset": float(m % 2),
        }

    def check_sum(self, given, rank):
        total = (rank_ordered_sum(given["x"]) + given["residual"]).bfloat16()
        assert_same_bits(given["residual_out"][rank], total)
        return total

    def check(self, given, rank):
        gain = given["weight"].double() + given["weight_offset"]
        assert_normalised(given["out"][rank], self.check_sum(given, rank), gain)


class Finalized(Normed):
    """Some routes are dropped, and their weights are NaN. M picks the other options."""

    def routed(self, m):
        routes, dtype = (6, 16, 1)[m % 3], (torch.bfloat16, torch.float32)[m % 2]
        indices = torch.randint(-12, 40, (m, routes), device="cuda", dtype=torch.int32)
        indices[1:2] = -1
        weights = random(m, routes, dtype=dtype).where(indices >= 0, math.nan)
        shared = random(m, self.hidden) if m % 4 < 2 else None
        return collectives.Routed(random(40, self.hidden), indices, weights, shared, 0.3)

    def arguments(self, world, m):
        return super().arguments(world, m) | {"x": each(world, self.routed, m)}


class Mixed(Summed):
    kind = collectives.AllReduceMix

    def arguments(self, world, m):
        return super().arguments(world, m) | {
            "weight": random(self.hidden),
            "streams": random(m, 4, self.hidden),
            "streams_out": each(world, poisoned, m, 4, self.hidden),
            "post": random(m, 4, dtype=torch.float32),
            "comb": random(m, 4, 4, dtype=torch.float32),
            "pre": random(m, 4, dtype=torch.float32),
            "eps": EPS,
        }

    def check(self, given, rank):
        total, mixed = rank_ordered_sum(given["x"]).bfloat16().double(), given["streams_out"][rank]
        exact = total[:, None] * given["post"][..., None]
        exact += given["comb"].double().mT @ given["streams"].double()
        assert_within(mixed, exact, 16)
        blend = (given["pre"].double()[..., None] * mixed).sum(1)
        assert_normalised(given["out"][rank], blend, given["weight"], slack=2.0**-14)


class Tail:
    kind, equal_on_all_ranks = collectives.LatentTail, True

    def __init__(self, **options):
        self.options = options

    def arguments(self, world, m):
        return {
            "routed": each(world, random, m, 3584),
            "shared": each(world, random, m, 7168),
            "weight": random(3584),
            "projection": list((random(7168, 3584) / 64).chunk(world)),
            "out": each(world, poisoned, m, 7168),
            "eps": EPS,
        }

    def check(self, given, rank):
        x = rank_ordered_sum(given["routed"]).bfloat16()
        spread = x.square().double().mean(-1, keepdim=True)
        z = (x * torch.rsqrt(spread + EPS) * given["weight"]).bfloat16()
        product = z.double() @ torch.cat(given["projection"]).double().T
        exact = product + rank_ordered_sum(given["shared"]).bfloat16()
        # Two roundings, and room for the few values of z that fall on a tie.
        allowed = 2.0**-8 * (product.abs() + exact.abs()) + 4e-3
        assert ((given["out"][rank] - exact).abs() <= allowed).all()


class Queries:
    kind, equal_on_all_ranks = collectives.QueryGather, True

    def __init__(self, heads=1, dtype=torch.bfloat16):
        self.heads, self.dtype = heads, dtype
        self.options = {"heads": heads, "head_dim": 576, "dtype": dtype}

    def any_bits(self, *shape):
        size = (*shape[:-1], shape[-1] * self.dtype.itemsize)
        return torch.randint(256, size, device="cuda", dtype=torch.uint8).view(self.dtype)

    def arguments(self, world, m):
        out = each(world, poisoned, m, world * self.heads, 576, dtype=self.dtype)
        return {"x": each(world, self.any_bits, m, self.heads, 576), "out": out}

    def check(self, given, rank):
        parts = [part.view(torch.uint8) for part in given["x"]]
        expected = torch.cat(parts, parts[0].ndim - 2)
        assert torch.equal(given["out"][rank].view(torch.uint8), expected)


class Keys(Queries):
    kind = collectives.KVGather

    def __init__(self, dtype=torch.bfloat16):
        self.dtype, self.options = dtype, {"width": 576, "dtype": dtype}

    def arguments(self, world, m):
        out = each(world, poisoned, world * m, 576, dtype=self.dtype)
        return {"x": each(world, self.any_bits, m, 576), "out": out}


class Merged:
    """Shards that are empty, by their level or by their length, hold NaN."""

    kind, equal_on_all_ranks = collectives.AttentionMerge, False

    def __init__(self, heads=3, width=512, dtype=torch.bfloat16, lse=torch.float32, base_2=False):
        self.heads, self.width, self.dtype, self.lse = heads, width, dtype, lse
        self.options = {"heads": heads, "head_dim": width, "dtype": dtype, "base_2": base_2}

    def arguments(self, world, m):
        heads = world * self.heads
        lse = 4 * random(world, heads, m, dtype=self.lse).mT
        for empty in (math.nan, math.inf, -math.inf):
            lse[torch.rand(lse.shape, device="cuda") < 0.1] = empty
        lse[:, :1, 0] = -math.inf
        given = {
            "lse": list(lse),
            "out": each(world, poisoned, m, self.heads, self.width, dtype=self.dtype),
        }
        if m % 2:  # One sequence has no token, and the last token is padding.
            given["starts"] = integers(0, m // 3, m // 3, m // 2, m - (m > 1))
            given["lengths"] = [torch.randint(3, (4,), device="cuda").int() for _ in range(world)]
        x = random(world, m, heads, self.width, dtype=self.dtype)
        x[self.levels(given) == -math.inf] = math.nan
        return given | {"x": list(x)}

    def levels(self, given):
        levels = torch.stack(given["lse"]).double().nan_to_num(*[-math.inf] * 3)
        if "starts" in given:
            tokens = torch.arange(levels.shape[1], device="cuda")
            sequence = torch.searchsorted(given["starts"], tokens, right=True) - 1
            lengths = torch.nn.functional.pad(torch.stack(given["lengths"]), (0, 1))
            levels[lengths[:, sequence] == 0] = -math.inf
        return levels * (math.log(2) if self.options["base_2"] else 1)

    def check(self, given, rank):
        own = slice(rank * self.heads, (rank + 1) * self.heads)
        weights = self.levels(given)[:, :, own].softmax(0).nan_to_num(0)[..., None]
        terms = weights * torch.stack(given["x"])[:, :, own].double().nan_to_num(0)
        assert_within(given["out"][rank], terms.sum(0), 16 * terms.abs().sum(0))


CASES = {
    "all_gather": Gathered,
    "all_reduce": Summed,
    "norm": Normed,
    "finalize": Finalized,
    "mix": Mixed,
    "tail": Tail,
    "queries": Queries,
    "kv": Keys,
    "merge": Merged,
}


def check_all(case, given):
    for name in OUTPUTS if case.equal_on_all_ranks else ():
        for other in given.get(name, [])[1:]:
            assert torch.equal(other.view(torch.uint8), given[name][0].view(torch.uint8))
    for rank in range(1 if case.equal_on_all_ranks else len(given["out"])):
        case.check(given, rank)
