"""Decides which variants computed the right thing. No variant is trusted for being first."""

import itertools
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from .._formats.dtypes import DTYPES
from .._formats.family import StoredVariant
from .elements import decode, element_bytes

_CHUNK = 1024  # elements
_CHUNKS_FOR_SCALE = 64
# Room for another order of summation, and for one rounding that falls the other way.
_DEFAULT_RTOL = {
    "f64": 1e-9,
    "f32": 1e-4,
    "f16": 4e-3,
    "bf16": 2e-2,
    "f8e4m3": 0.125,
    "f8e5m2": 0.25,
    "f8e8m0": 0.0,
    "f4e2m1": 0.5,
    "f6e2m3": 0.125,
    "f6e3m2": 0.25,
}


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None


class Elements(NamedTuple):
    dtype: str
    content: bytes

    @property
    def starts(self) -> range:
        return range(0, len(self.content), _CHUNK * element_bytes(self.dtype))

    def chunk(self, start: int) -> bytes:
        return self.content[start : start + _CHUNK * element_bytes(self.dtype)]

    def numbers(self, every: int = 1) -> Iterator[float]:
        chunks = (decode(self.dtype, self.chunk(start)) for start in self.starts[::every])
        return itertools.chain.from_iterable(chunks)


Outputs = dict[str, Elements]


class Verdict(NamedTuple):
    accepted: list[StoredVariant]
    rejected: dict[StoredVariant, str]
    problem: str  # why nothing was accepted, where no variant can be blamed


def _bounds(reference: Elements, tolerance: Tolerance) -> tuple[float, float]:
    if not DTYPES[reference.dtype].is_float:
        return 0.0, float(tolerance.atol or 0)
    rtol = _DEFAULT_RTOL[reference.dtype] if tolerance.rtol is None else tolerance.rtol
    if tolerance.atol is not None:
        return rtol, float(tolerance.atol)
    # A sum that cancels keeps the error of its terms. The median ignores masks such as -1e30.
    sample = reference.numbers(every=len(reference.starts) // _CHUNKS_FOR_SCALE + 1)
    sizes = sorted(abs(value) for value in sample if value and math.isfinite(value))
    return rtol, rtol * sizes[len(sizes) // 2] if sizes else 0.0


def _is_close(got: float, wanted: float, rtol: float, atol: float) -> bool:
    if math.isfinite(wanted):
        return abs(got - wanted) <= atol + rtol * abs(wanted)
    return got == wanted or (math.isnan(got) and math.isnan(wanted))


def difference(outputs: Outputs, reference: Outputs, tolerance: Tolerance) -> str:
    """The first element that is out of tolerance, in words; empty if there is none."""
    for name, theirs in reference.items():
        ours = outputs[name]
        if ours == theirs:
            continue
        rtol, atol = _bounds(theirs, tolerance)
        for number, start in enumerate(theirs.starts):
            if ours.chunk(start) == theirs.chunk(start):
                continue
            got, wanted = (decode(side.dtype, side.chunk(start)) for side in (ours, theirs))
            if all(map(atol.__ge__, map(abs, map(operator.sub, got, wanted)))):
                continue
            for index, (a, b) in enumerate(zip(got, wanted, strict=True), number * _CHUNK):
                if not _is_close(a, b, rtol, atol):
                    why = "NaN, or never written" if math.isnan(a) else f"{a:.7g}"
                    return (
                        f"element {index} of {name}: expected {b:.7g}, got {why} "
                        f"(rtol {rtol:.3g}, atol {atol:.3g})"
                    )
    return ""


def _count_nans(outputs: Outputs) -> int:
    return sum(sum(map(math.isnan, elements.numbers())) for elements in outputs.values())


def _has_a_number(outputs: Outputs) -> bool:
    return any(any(map(math.isfinite, elements.numbers())) for elements in outputs.values())


class Vote:
    """Sorts variants into camps that agree, keeping one set of outputs for each camp."""

    def __init__(
        self,
        tolerance: Tolerance,
        expected: Outputs | None,
        suspects: Collection[StoredVariant] = (),
    ) -> None:
        self._suspects = suspects  # Rejected before, they can break a tie but outvote nobody.
        self._tolerance = tolerance
        self._trusted = expected is not None
        self._camps: list[tuple[Outputs, list[StoredVariant]]] = (
            [(expected, [])] if expected else []
        )

    def add(self, variant: StoredVariant, outputs: Outputs) -> None:
        for reference, members in self._camps:
            if not difference(outputs, reference, self._tolerance):
                members.append(variant)
                return
        self._camps.append((outputs, [variant]))

    def _leader(self) -> int | None:
        """The largest camp, unless another is as large or has fewer NaNs to its name."""
        if self._trusted or len(self._camps) == 1:
            return 0
        ranks = [
            (sum(v not in self._suspects for v in members), len(members), -_count_nans(outputs))
            for outputs, members in self._camps
        ]
        best = max(ranks)
        decided = ranks.count(best) == 1 and best[-1] == max(rank[-1] for rank in ranks)
        return ranks.index(best) if decided else None

    def verdict(self) -> Verdict:
        leader = self._leader()
        if leader is None:
            (first, some), (second, others) = self._camps[:2]
            return Verdict(
                [],
                {},
                f"{_named(others)} disagrees with {_named(some)}, and nothing shows which is "
                f"right: {difference(second, first, self._tolerance)}. Supply inputs with their "
                "expected outputs, or a wider tolerance",
            )
        reference, accepted = self._camps[leader]
        if not _has_a_number(reference):
            return Verdict([], {}, "no output holds a finite number to compare. Supply inputs")
        source = "the expected outputs" if self._trusted else _named(accepted)
        rejected: dict[StoredVariant, str] = {}
        for outputs, members in self._camps[:leader] + self._camps[leader + 1 :]:
            found = difference(outputs, reference, self._tolerance) or "at the tolerance's edge"
            rejected |= dict.fromkeys(members, f"it disagrees with {source}: {found}")
        return Verdict(accepted, rejected, "")


def _named(variants: Sequence[StoredVariant]) -> str:
    return str(variants[0]) + (f" and {len(variants) - 1} more" if variants[1:] else "")
