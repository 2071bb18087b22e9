"""Seeded values for a signature's variables: distinct sizes, and the edges of each range."""

import math
import random
import re
from collections.abc import Iterator

from runtime._formats.dtypes import DTYPES
from runtime._formats.operations import float_to_bits, unsigned
from runtime._formats.signature import ScalarRule, Signature

from .._lift.host import HostFunction

_STYLES = ("distinct", "small", "round", "edge", "equal", "mixed", "any", "mixed")
_ROUND = 128
_MAX_THRESHOLDS = 16
_FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, 1e-6, 1e-40, 3e38, math.inf, -math.inf, math.nan)


class Sampler:
    def __init__(self, signature: Signature, host: HostFunction) -> None:
        self._signature = signature
        self._random = random.Random(0)
        self._taken: set[int] = set()
        self._common = 1
        # Taken from the host function, since a wrong plan might have lost them.
        lines = host.module.body(host.name)
        tests = (line for line in lines if re.search(r"= (icmp|[su]div|[su]rem) ", line))
        limits = {int(n) for line in tests for n in re.findall(r"(?<= )-?\d+\b", line)}
        self._limits = sorted(limit + step for limit in limits | {0} for step in (-1, 0, 1))
        bounds = {int(n) for n in re.findall(r"(?m)= icmp .* (-?\d+)$", "\n".join(lines))}
        self._thresholds = sorted(bounds, key=lambda n: (-abs(n), n))[:_MAX_THRESHOLDS]
        tests = (line for line in lines if "= fcmp " in line)
        reals = {float(n) for line in tests for n in re.findall(r" (-?\d\.\d+e[-+]\d+)", line)}
        self._floats = [
            *_FLOATS,
            *(real * scale for real in sorted(reals) for scale in (0.9, 1, 1.1)),
        ]

    def __iter__(self) -> Iterator[list[int]]:
        while True:
            for style in _STYLES:
                self._taken.clear()
                self._common = self._random.choice((_ROUND, 1024, 4096))
                yield self._sample(style)

    def at_thresholds(self) -> Iterator[list[int]]:
        """Every integer at, below and above each constant that the host function compares with."""
        for threshold in self._thresholds:
            for side in ("below", "at", "above"):
                self._common = threshold
                yield self._sample(side)

    def _sample(self, style: str) -> list[int]:
        signature, pick = self._signature, self._random
        words = [
            0
            if rule.nullable and not pick.randrange(4)
            else pick.randrange(1, (1 << 47) // step) * step
            for rule in signature.tensors + signature.pointers
            for step in [rule.align if style in ("any", "small") else max(rule.align, _ROUND)]
        ]
        for rule in signature.scalars:
            words += [self._scalar(rule, style), pick.randrange(2)]
        for dim in signature.dims:
            words.append(unsigned(self._integer(dim.min, dim.max, dim.multiple_of, style), 64))
        words += [pick.randrange(1, 200) for _ in signature.facts]
        computed = (ScalarRule(*item, None, None, None, 1) for item in signature.computed)
        return words + [self._scalar(rule, style) for rule in computed]

    def _integer(self, low: int, high: int, multiple: int, style: str) -> int:
        pick = self._random
        first, last = -(-low // multiple), high // multiple
        if style == "mixed":
            style = pick.choice(_STYLES[:5])
        for _ in range(8):
            match style:
                case "distinct":
                    count = max(first, 0) + pick.randrange(2, 600)
                case "small":
                    count = max(first, 0) + pick.randrange(0, 12)
                case "round":
                    count = pick.randrange(1, 40) * _ROUND
                case "equal" | "at":
                    count = self._common // multiple
                case "below":
                    count = (self._common - 1) // multiple
                case "above":
                    count = self._common // multiple + 1
                case "edge":
                    power = (1 << pick.randrange(63)) + pick.randrange(-1, 2)
                    near = pick.choice(self._limits) + pick.choice((0, multiple - 1))
                    count = pick.choice((first, last, power, near // multiple, near // multiple))
                case _:
                    count = pick.randint(first, last) >> pick.randrange(32)
            value = min(max(count, first), last) * multiple
            if style != "distinct" or value not in self._taken:
                break
        self._taken.add(value)
        return value

    def _scalar(self, rule: ScalarRule, style: str) -> int:
        dtype, pick = DTYPES[rule.dtype], self._random
        if not dtype.is_float:
            low, high = dtype.integer_range
            low = low if rule.min is None else int(rule.min)
            high = high if rule.max is None else int(rule.max)
            if high - low < 4:
                return unsigned(pick.randint(low, high), dtype.bits)
            return unsigned(self._integer(low, high, rule.multiple_of, style), dtype.bits)
        real = pick.uniform(0.1, 10)
        if style in ("edge", "mixed"):
            real = pick.choice(self._floats)
        elif style == "any":
            real = pick.choice((-1, 1)) * 2 ** pick.uniform(-30, 30)
        return float_to_bits(rule.dtype, real)
