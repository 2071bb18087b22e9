"""The exceptions that the runtime raises."""

from __future__ import annotations

from collections.abc import Iterable


class Error(Exception):
    """The base of every error that the runtime raises."""


class BundleError(Error):
    """A bundle, tuning table or file of calls is missing, damaged or too new."""


class CallError(Error):
    """A call was refused, and nothing was launched."""


class OverlapError(CallError):
    """A written tensor shares memory with another. Both are named by leaf."""

    def __init__(self, message: str, written: str = "", other: str = "") -> None:
        super().__init__(message)
        self.written = written
        self.other = other


class UnknownOutput(CallError):
    """An output was left out, and the other arguments do not say how to make it."""

    def __init__(self, kernel: str, leaf: str = "", why: str = "", remedy: str = "") -> None:
        name = leaf.partition("[")[0]
        rest = f": {name} cannot be allocated, since {why}. Pass {name}{remedy}." if leaf else ""
        super().__init__(kernel + rest)  # Unpickling passes the whole message.


class DeviceError(Error):
    """There is no usable GPU or driver, or the bundle was not built for this one."""


class DriverError(Error):
    """A driver call failed. `code` is its CUresult; after a `sticky` one, restart the process."""

    def __init__(self, message: str, code: int = 0, sticky: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.sticky = sticky


class ReplayError(Error):
    """A strict replay met a compile that the bundle does not answer, or a verified one differed."""


class UsageError(Error):
    """The command line is wrong."""


class UnknownKernelError(BundleError, KeyError):
    """Also a KeyError, so that a bundle behaves as a mapping."""

    def __str__(self) -> str:
        return str(self.args[0])


class Refusal(Exception):
    """Why one variant does not take a call. It reaches users inside a CallError."""

    def __init__(self, text: str, subject: str = "", actual: object = None) -> None:
        super().__init__(text)
        self.subject = subject  # what in the spec decides it, such as "x.shape[1]" or "when"
        self.actual = actual


class NeedsCopy(Refusal):
    """An array cannot be used as it is, but `copy`, such as "a copy on the GPU", could."""

    def __init__(self, text: str, copy: str) -> None:
        super().__init__(text)
        self.copy = copy


def copy_advice(copy: str, written: bool) -> str:
    """Whoever passes a copy of an output, and is not told more, loses the result."""
    back = ", keep it, and copy the result back from it" if written else ""
    return f"Pass {copy}{back}."


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A sentence naming the nearest choice, with a leading space; empty if none is near."""
    import difflib  # Only failures pay for this import.

    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(str(word).lower()[:100], by_lower, n=1)
    return f" Did you mean '{by_lower[near[0]]}'?" if near else ""


def listed(items: Iterable[object], limit: int = 12) -> str:
    words = [str(item) for item in items]
    if len(words) > limit:
        words[limit:] = [f"and {len(words) - limit} more"]
    return ", ".join(words) or "none"
