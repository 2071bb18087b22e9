"""Compilation targets, and the GPUs that each one's cubins run on."""

import re
from typing import NamedTuple

from .._errors import did_you_mean

TARGETS = (
    *("sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_90a"),
    *(f"sm_{sm}{suffix}" for sm in (100, 101, 103, 110, 120, 121) for suffix in ("", "a", "f")),
)
# Families are listed, since NVIDIA allows exceptions to "same major, later minor".
_FAMILIES = {(10, 0): (0, 3), (10, 1): (1,), (10, 3): (3,), (11, 0): (0,), (12, 0): (0, 1)}
_SPELLING = re.compile(r"(?:sm|compute)?[_-]?(\d{1,2})\.?(\d)([af]?)", re.ASCII)


class Target(NamedTuple):
    major: int
    minor: int
    suffix: str  # "a": this GPU only; "f": its family; "": every later minor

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
        if self.suffix == "a":
            return minor == self.minor
        if self.suffix == "f":
            return minor in _FAMILIES.get((self.major, self.minor), (self.minor,))
        return minor >= self.minor


def find_target(spelling: object) -> Target | None:
    """Reads `sm_90a`, `sm90a`, `9.0a` and the like."""
    match = _SPELLING.fullmatch(str(spelling).strip().lower())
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
