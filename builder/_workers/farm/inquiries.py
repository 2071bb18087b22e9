"""Asks a farm about itself without sending it any code, and never waits for ever."""

import asyncio
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def bounded(call: Callable[[], T], seconds: float) -> T:
    """Raises TimeoutError. Most of Dask's calls take no limit, and an executor's exit waits."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(seconds)


def scheduler_python(client: Any, seconds: float) -> str:
    return str(bounded(lambda: client.sync(client.scheduler.versions), seconds)["host"]["python"])


def worker_pythons(
    client: Any, addresses: Collection[str], seconds: float
) -> dict[str, str | None]:
    """Each one's version, or None if it does not answer."""

    async def ask(address: str) -> str | None:
        asked = client.scheduler.broadcast(msg={"op": "versions"}, workers=[address])
        try:
            return str((await asyncio.wait_for(asked, seconds))[address]["host"]["python"])
        except (OSError, KeyError):
            return None

    async def ask_all() -> dict[str, str | None]:
        return dict(zip(addresses, await asyncio.gather(*map(ask, addresses)), strict=True))

    return bounded(lambda: client.sync(ask_all), 2 * seconds) if addresses else {}


def python_mismatch(version: str | None) -> str | None:
    """Functions travel as byte code, which crashes any other minor version."""
    if version is None:
        return "it does not answer"
    theirs, ours = ".".join(version.split(".")[:2]), f"{sys.version_info[0]}.{sys.version_info[1]}"
    return None if theirs == ours else f"it runs Python {theirs}, and this machine runs {ours}"
