"""What all operations share: choosing kernels, checking a whole call, and then launching it."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from .._arguments.frameworks import current_stream_of, framework_of, stream_handle
from .._arguments.tensor import unwrap_handle
from .._bundle import Bundle
from .._cuda.streams import Turns
from .._errors import BundleError, CallError
from .._kernel import Kernel, dispatcher_of
from ._groups import Group, whole_number
from ._workspace import Region, Workspace

_TRANSPORTS = ("multicast", "peers")


class Options(TypedDict, total=False):
    timeout: float
    transport: str | None


_WITH_GIVEN_OUTPUTS = {"allocate": False}


class Step(NamedTuple):
    kernel: Kernel
    arguments: dict[str, Any]


class Poller(NamedTuple):
    kernel: Kernel
    blocks: int  # at full capacity
    cluster: int = 1
    lone_blocks: int = 0  # of the form that takes over where that cluster does not fit


def has_axis(kernel: Kernel, name: str) -> bool:
    return any(axis.name == name for axis in dispatcher_of(kernel).family.interface.axes)


class Rehearsal:
    """Given as the stream, it gets a checked call's steps, and nothing is launched."""

    steps: Sequence[Step] = ()
    like: Any = None


class Operation:
    """A subclass finds its kernels, calls `_open`, and gives each call's steps to `_run`."""

    _protocol = 1  # how its kernels use the workspace

    def __init__(
        self,
        bundle: Bundle,
        group: Group,
        capacity: int,
        timeout: float = 30.0,
        transport: str | None = None,
    ) -> None:
        self._name = name = type(self).__name__
        if not isinstance(group, Group):
            raise CallError(
                f"{name}: expected a TorchGroup or an AddressGroup, got {type(group).__name__}. "
                f"For simulated ranks, use group.create({name}, bundle, ...)."
            )
        if type(timeout) not in (int, float) or not 0 < timeout <= 1e6:
            raise CallError(f"{name}: timeout: expected seconds from 0 to 1e6, got {timeout!r}.")
        if transport not in (None, *_TRANSPORTS):
            raise CallError(
                f"{name}: transport: expected 'multicast', 'peers' or None, got {transport!r}."
            )
        self._bundle, self._group, self._timeout = bundle, group, math.ceil(timeout * 1e9)
        self._turns = Turns(group._context.ordinal)
        group._releases.append(self._turns.close)
        self._wanted_transport, self.transport = transport, "peers"
        self.capacity = whole_number(f"{name}: capacity", capacity, 1, 65535)
        self._refuse_if_closed()

    def _refuse_if_closed(self) -> None:
        if self._group._closed:
            raise CallError(f"{self._name}: its group has been closed. Make a new one.")

    def _kernel(self, name: str, **axes: Any) -> Kernel:
        """Loaded now: a load in the middle of a call could wait for a kernel that is polling."""
        rebuild = "Build it from the specs of this version of Cubinet"
        if name not in self._bundle:
            raise BundleError(f"{self._name}: the bundle has no kernel {name}. {rebuild}.")
        try:
            kernel = self._bundle[name].select(protocol=self._protocol)
        except CallError as error:
            raise BundleError(
                f"{self._name}: this runtime lays out workspaces for protocol {self._protocol}, "
                f"and the bundle's kernels do not ({error}) {rebuild}."
            ) from None
        if axes.get("transport") == "peers" and not has_axis(kernel, "transport"):
            del axes["transport"]  # A receiver of format 1 has no fence, which suits only peers.
        try:
            kernel = kernel.select(**axes)
        except CallError as error:
            raise BundleError(f"{self._name}: {error} {rebuild}, with --full.") from None
        context, variants = self._group._context, dispatcher_of(kernel).variants()
        if not any(variant.target.runs_on(context.device.capability) for variant in variants):
            raise BundleError(
                f"{self._name}: the bundle has no {name} with {axes} for {context.device}. "
                f"{rebuild}, with --full and a target that runs on this GPU."
            )
        kernel.preload(context.ordinal)
        return kernel

    def _open(
        self, regions: Mapping[str, Region], first_number: int = 0, settings: object = None
    ) -> None:
        """`settings` are what all ranks must agree on, beside the regions."""
        layout = repr((self._protocol, self._name, settings, list(regions.items())))
        workspace = Workspace(self._group, self._name, regions, first_number, layout)
        self._workspace = workspace
        self._link = {
            "state": workspace.state,
            "alarm": workspace.alarm,
            "timeout": self._timeout,
            "rank": self._group.rank,
        }

    def _on_transport(self, *wanted: tuple[str, dict[str, Any]]) -> list[Kernel]:
        """On multicast where both the machine and the bundle have it, unless the caller chose.

        A kernel that receives has the axis too, since what came by multicast needs a fence.
        """
        chosen, possible = self._wanted_transport, self._workspace.has_multicast
        if chosen == "multicast" and not (possible and wanted):
            lacking = "this group has no multicast address" if wanted else "it sends to peers only"
            raise CallError(f"{self._name}: transport is 'multicast', but {lacking}. Leave it out.")
        if possible and wanted and chosen != "peers":
            try:
                found = [self._kernel(name, **axes, transport="multicast") for name, axes in wanted]
            except BundleError:
                if chosen:
                    raise
            else:
                self.transport = "multicast"
                return found
        return [self._kernel(name, **axes, transport="peers") for name, axes in wanted]

    def _rows(self, name: str, tensor: Any) -> int:
        try:
            return int(tensor.shape[0])
        except (AttributeError, IndexError, TypeError):
            raise CallError(
                f"{self._name}: {name}: expected a tensor with a row for each token, got "
                f"{type(tensor).__name__}."
            ) from None

    def _tokens(self, name: str, x: Any, out: Any, out_rows_each: int = 1) -> int:
        tokens, found = self._rows(name, x), self._rows("out", out)
        if tokens > self.capacity:
            raise CallError(
                f"{self._name}: {name}: expected at most the capacity of {self.capacity} tokens, "
                f"got {tokens}. Make the operation with a larger capacity."
            )
        if found != tokens * out_rows_each:
            raise CallError(
                f"{self._name}: out: expected {tokens * out_rows_each} rows for the {tokens} of "
                f"{name}, got {found}."
            )
        return tokens

    def _expect_each_token(self, name: str, tensor: Any, *shape: int) -> None:
        self._rows(name, tensor)
        if (found := tuple(tensor.shape[1:])) != shape:
            raise CallError(
                f"{self._name}: {name}: expected {list(shape)} for each token, as the operation "
                f"was made for, got {list(found)}."
            )

    def _step(self, kernel: Kernel, **arguments: Any) -> Step:
        return Step(kernel, arguments | self._link)

    def _stream_of(self, like: Any) -> int:
        stream = current_stream_of(like, self._group._context.ordinal)
        if stream is None:
            raise CallError(
                f"{self._name}: stream: none was given, and `out` comes from no framework with a "
                "current stream. Pass stream=."
            )
        return stream

    @contextlib.contextmanager
    def _turn_on(self, stream: Any, like: Any) -> Iterator[Any]:
        """Gives the stream to launch on, once that is ordered after this operation's last call."""
        if stream is None:
            stream = self._stream_of(like)
            # torch never destroys its streams.
            owner = framework if (framework := framework_of(like)).is_torch else None
        else:
            owner = None if type(unwrap_handle(stream)) is int else stream
        self._turns.begin(handle := stream_handle(stream))
        yield stream
        self._turns.end(handle, owner)

    def _run(self, steps: Sequence[Step], like: Any, stream: Any) -> None:
        """A call that stopped after its first kernel would put this rank out of step."""
        self.check()
        for kernel, arguments in steps:
            if not kernel.supports(**arguments, options=_WITH_GIVEN_OUTPUTS):
                try:
                    kernel.explain(**arguments, options=_WITH_GIVEN_OUTPUTS)
                except CallError as error:
                    raise CallError(f"{self._name}: {error}") from None
        if isinstance(stream, Rehearsal):
            stream.steps, stream.like = steps, like
            return
        with self._turn_on(stream, like) as chosen:
            try:
                for kernel, arguments in steps:
                    kernel(**arguments, stream=chosen)
            except BaseException:
                self._workspace.out_of_step = True
                raise

    def _in_phases(self, steps: Sequence[Step]) -> Sequence[Step]:
        """The same work, with no step that both sends and polls."""
        return steps

    def _pollers(self) -> list[Poller]:
        raise NotImplementedError

    def check(self) -> None:
        """Raises if a call that has finished missed a rank. It does not wait for the GPU."""
        self._refuse_if_closed()
        self._workspace.check()

    def reset(self) -> None:
        """All ranks call it. It waits for their GPUs, and leaves graphs valid."""
        self._refuse_if_closed()
        self._workspace.reset()
