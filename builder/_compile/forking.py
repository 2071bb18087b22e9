"""Copies of a worker, for work that must leave the worker as it is."""

import contextlib
import ctypes
import os
import signal
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar

_SET_PARENT_DEATH_SIGNAL = 1
Result = TypeVar("Result")


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _fork(work: Callable[[Connection], None]) -> tuple[int, Connection]:
    ours, theirs = Pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            ours.close()
            die_with_parent()
            work(theirs)
        finally:
            os._exit(1)
    theirs.close()
    return child, ours


@contextlib.contextmanager
def copy_running(work: Callable[[Connection], None]) -> Iterator[Connection]:
    child, connection = _fork(work)
    try:
        yield connection
    finally:
        connection.close()
        os.waitpid(child, 0)


def in_a_copy(work: Callable[[], Result]) -> Result:
    """If the copy crashes, this process ends in the same way, so that its parent can say how."""
    child, connection = _fork(lambda theirs: theirs.send(work()))
    with connection, contextlib.suppress(EOFError):
        result: Result = connection.recv()
        os.waitpid(child, 0)
        return result
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0:
        signal.raise_signal(-status)
    os._exit(abs(status))
