"""Programmatic dependent launch, which compiles to nothing for a target before sm_90."""

from cutlass import cute

from ._tracing import is_hopper_or_later

__all__ = ["available", "release", "wait"]


def available() -> bool:
    """The value for a launch's `use_pdl`."""
    return is_hopper_or_later()


def wait() -> None:
    """Holds this thread until the earlier kernel has finished and its writes are visible."""
    if available():
        cute.arch.griddepcontrol_wait()


def release() -> None:
    """Lets the next kernel start, once every block has called this or left."""
    if available():
        cute.arch.griddepcontrol_launch_dependents()
