"""Compilation targets, and the GPUs that each one's cubins run on."""

from __future__ import annotations

import re
from collections.abc import Collection

from .._errors import did_you_mean
from .._records import Record

TARGETS = (
    *("sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_90a"),
    *(
        f"sm_{sm}{suffix}"
        for sm in (100, 101, 103, 107, 110, 120, 121)
        for suffix in ("", "a", "f")
    ),
)
_OLD_THOR = (10, 1)  # CUDA 13 renamed it 11.0. It shares no cubin with the rest of 10.x.
_SPELLING = r"(?a)(?:sm|compute)?[_-]?(\d{1,2})\.?(\d)([af]?)"


class Target(Record):
    major: int
    minor: int
    suffix: str  # "a": this GPU only; "f" and "": every later minor too

    def __str__(self) -> str:
        return f"sm_{self.sm}{self.suffix}"

    @property
    def sm(self) -> int:
        return self.major * 10 + self.minor

    @property
    def specificity(self) -> tuple[bool, int, bool]:
        """Among targets that run on one GPU, the greatest is the closest fit."""
        return self.suffix == "a", self.minor, self.suffix == "f"

    def runs_on(self, capability: tuple[int, int]) -> bool:
        major, minor = capability
        if major != self.major:
            return False
        if self.suffix == "a" or _OLD_THOR in (capability, (self.major, self.minor)):
            return minor == self.minor
        return minor >= self.minor


def targets_meant(wanted: Collection[Target], available: Collection[Target]) -> set[Target]:
    """Those of one kernel's targets that `--target` picks. One for a family stands in for `a`."""
    stand_ins = (x if x in available or x.suffix != "a" else x._replace(suffix="f") for x in wanted)
    return set(available).intersection(stand_ins) if wanted else set(available)


def compiler_problem(target: Target, cuda: tuple[int, int]) -> str:
    """Why the compiler of this CUDA version cannot build for the target; "" if it can."""
    has = "the DSL's compiler is from CUDA {}.{}".format(*cuda)
    if target.sm == 101 and cuda >= (13, 0):
        return (
            f"{has}, which calls Thor sm_110. Use the target {target._replace(major=11, minor=0)}."
        )
    if target.sm == 110 and cuda < (13, 0):
        return (
            f"{target} needs CUDA 13, and {has}. Install nvidia-cutlass-dsl[cu13]; or, for a Thor "
            f"that runs CUDA 12, use the target {target._replace(major=10, minor=1)}."
        )
    if target.sm == 107:
        return (
            f"{target} needs CUDA 13.4 and its modes of shared memory, which a launch plan cannot "
            "express. Use the target sm_100f, which also runs there."
        )
    return ""


def find_target(spelling: object) -> Target | None:
    """Reads `sm_90a`, `sm90a`, `9.0a` and the like."""
    if isinstance(spelling, str) and spelling in TARGETS:  # A server need compile no pattern.
        number = spelling[3:].rstrip("af")
        return Target(*divmod(int(number), 10), spelling[3 + len(number) :])
    match = re.fullmatch(_SPELLING, str(spelling).strip().lower())
    return Target(int(match[1]), int(match[2]), match[3]) if match else None


def known_target(spelling: str) -> Target:
    """Raises ValueError, with words for the user."""
    target = find_target(spelling)
    if target is None or str(target) not in TARGETS:
        raise ValueError(
            f"expected a target ({', '.join(TARGETS)}), got '{spelling}'."
            + did_you_mean(spelling, TARGETS)
        )
    return target
