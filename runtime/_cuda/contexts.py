"""CUDA contexts, and the modules loaded into each.

A module is never unloaded: a captured graph may still hold its kernels.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from .._arguments.binding import Call
from .._errors import BundleError, DeviceError
from .._formats.device import RESERVED_SHARED_BYTES, Device
from .._formats.family import StoredVariant
from .._formats.interpreter import Launch, shared_limit
from .._formats.plan import CLUSTER, AnyMap, Function
from .driver import NO_CONTEXT, Driver, driver
from .settings import cluster_cap

_DEVICE_FACTS = {
    "sm_count": "MULTIPROCESSOR_COUNT",
    "l2_bytes": "L2_CACHE_SIZE",
    "shared_bytes_per_block": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "shared_bytes_per_sm": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
}
_FUNCTION_QUERIES_SINCE = 12040
_PDL_IN_GRAPHS_SINCE = 12030
_INVALID_CLUSTER_SIZE = 912
_BLACKWELL = {(10, 0), (10, 1), (10, 3), (11, 0), (12, 0), (12, 1)}

_lock = threading.RLock()
_contexts: dict[int, Context] = {}  # by id, which unlike a handle is never reused
_primary_handles: dict[int, Any] = {}


def describe_ordinal(cuda: Driver, ordinal: int) -> Device:
    """The description of a device that is present. It creates no context."""
    handle = _device_handle(cuda, ordinal)

    def attribute(name: str) -> int:
        key = getattr(cuda.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(cuda.call("cuDeviceGetAttribute", key, handle))

    name = cuda.call("cuDeviceGetName", 256, handle).split(b"\0")[0].decode(errors="replace")
    major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    device = Device(f"{major}.{minor}", name=name)
    for fact, key in _DEVICE_FACTS.items():
        setattr(device, fact, attribute(key))
    return device


def _device_handle(cuda: Driver, ordinal: int) -> Any:
    count = cuda.call("cuDeviceGetCount")
    if not 0 <= ordinal < count:
        raise DeviceError(f"There is no device cuda:{ordinal}; this process sees {count}.")
    return cuda.call("cuDeviceGet", ordinal)


def current_context_id(cuda: Driver) -> int:
    """0 on a thread with no context."""
    status, context_id = cuda.api.cuCtxGetId(cuda.api.CUcontext(0))
    if status == NO_CONTEXT:
        return 0
    if status:
        raise cuda.error(int(status), "cuCtxGetId")
    return int(context_id)


def find_context(ordinal: int | None, address: int | None = None, stream: int = 0) -> Context:
    """The stream's green context, or else the current one, if on the device; else its primary.

    With no device named and no such context, the device is the one that holds `address`.
    """
    cuda = driver()
    if green := cuda.green_context(stream):
        context = _remember(cuda, green, None)
        if ordinal in (None, context.ordinal):
            return context
    elif current := current_context_id(cuda):
        if current not in _contexts:
            _remember(cuda, cuda.call("cuCtxGetCurrent"), int(cuda.call("cuCtxGetDevice")))
        if ordinal in (None, _contexts[current].ordinal):
            return _contexts[current]
    if ordinal is None:
        ordinal = device_holding(address) or 0
    with _lock:
        handle = _primary_handles.get(ordinal)
        # A reset of the device destroys the primary context, which must then be retained anew.
        if handle is None or cuda.api.cuCtxGetId(handle)[0]:
            handle = cuda.call("cuDevicePrimaryCtxRetain", _device_handle(cuda, ordinal))
            _primary_handles[ordinal] = handle
    return _remember(cuda, handle, ordinal)


def context_for(call: Call) -> Context:
    call.ordinal()  # Arguments on two devices are refused even where there is no driver.
    call.locate_arrays(device_holding)
    return find_context(call.ordinal(), call.first_address(), call.stream() or 0)


def device_holding(address: int | None) -> int | None:
    """None where there is no choice to make, or the driver does not know the address."""
    cuda = driver()
    if not address or not 0 < address < 1 << 64 or cuda.call("cuDeviceGetCount") == 1:
        return None
    key = cuda.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, ordinal = cuda.api.cuPointerGetAttribute(key, address)
    return None if status or int(ordinal) < 0 else int(ordinal)


def _remember(cuda: Driver, handle: Any, ordinal: int | None) -> Context:
    context_id = int(cuda.call("cuCtxGetId", handle))
    if context_id not in _contexts:
        if ordinal is None:
            cuda.call("cuCtxPushCurrent", handle)
            ordinal = int(cuda.call("cuCtxGetDevice"))
            cuda.call("cuCtxPopCurrent")
        _contexts.setdefault(context_id, Context(cuda, context_id, handle, ordinal))
    return _contexts[context_id]


class Context:
    def __init__(self, cuda: Driver, context_id: int, handle: Any, ordinal: int) -> None:
        self.cuda = cuda
        self.cuda_version: int | None = cuda.version
        self.id = context_id
        self.handle = handle
        self.ordinal = ordinal
        self.device = describe_ordinal(cuda, ordinal)
        self.device.sm_count = self._granted_sms() or self.device.sm_count
        self.mends_tensor_maps = self.device.capability in _BLACKWELL
        self.has_pdl = cuda.version >= _PDL_IN_GRAPHS_SINCE
        self._lock = threading.Lock()
        self._functions: dict[tuple[str, tuple[Function, ...]], list[int]] = {}
        self._images: list[bytes] = []  # The driver may read an image after loading it.
        self._clusters: dict[tuple[int, int], int] = {}  # by function and size

    def _granted_sms(self) -> int | None:
        """A green context has only some of the device's SMs."""
        if self.cuda.version < _FUNCTION_QUERIES_SINCE:
            return None
        kind = self.cuda.api.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        status, resource = self.cuda.api.cuCtxGetDevResource(self.handle, kind)
        return None if status else int(resource.sm.smCount)

    @contextlib.contextmanager
    def made_current(self) -> Iterator[None]:
        if current_context_id(self.cuda) == self.id:
            yield
            return
        self.cuda.call("cuCtxPushCurrent", self.handle)
        try:
            yield
        finally:
            self.cuda.api.cuCtxPopCurrent()

    def loaded(self, variant: StoredVariant) -> list[int] | None:
        return self._functions.get((variant.entry.cubin, variant.plan.functions))

    def load(self, variant: StoredVariant) -> list[int]:
        """The handles of the variant's functions, loaded once however many threads ask."""
        if (handles := self.loaded(variant)) is not None:
            return handles
        image, functions = variant.read_cubin(), variant.plan.functions
        with self._lock, self.made_current():
            if (handles := self.loaded(variant)) is None:
                module = self.cuda.call("cuModuleLoadData", image, doing=f"Loading {variant}")
                self._images.append(image)
                handles = [self._prepare(module, function, variant) for function in functions]
                self._functions[variant.entry.cubin, functions] = handles
        return handles

    def _prepare(self, module: Any, function: Function, variant: StoredVariant) -> int:
        cuda, doing = self.cuda, f"Loading {variant}"
        handle = cuda.call("cuModuleGetFunction", module, function.name.encode(), doing=doing)
        if cuda.version >= _FUNCTION_QUERIES_SINCE:
            cuda.call("cuFuncLoad", handle, doing=doing)
            self._check_params(handle, function, variant)
        settings = {
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": shared_limit(self.device, function),
            "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 1 if self.device.capability[0] >= 9 else None,
            "PREFERRED_SHARED_MEMORY_CARVEOUT": self._carveout(function),
        }
        for name, value in settings.items():
            if value is not None:
                key = getattr(cuda.api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                cuda.call("cuFuncSetAttribute", handle, key, value, doing=doing)
        return int(handle)

    def _check_params(self, handle: Any, function: Function, variant: StoredVariant) -> None:
        sizes: list[int] = []
        while len(sizes) <= len(function.param_sizes):
            status, _, size = self.cuda.api.cuFuncGetParamInfo(handle, len(sizes))
            if status:
                break
            sizes.append(int(size))
        if tuple(sizes) != function.param_sizes:
            raise BundleError(
                f"{variant}: the plan passes parameters of {list(function.param_sizes)} bytes, "
                f"but the cubin takes {sizes}. Build the bundle again."
            )

    def _carveout(self, function: Function) -> int | None:
        """The percentage of L1 to use as shared memory, so that `min_blocks` fit on an SM."""
        if function.carveout is not None or function.min_blocks <= 1:
            return function.carveout
        if function.dynamic_shared_bytes is None:
            return 100
        block = function.static_shared_bytes + function.dynamic_shared_bytes + RESERVED_SHARED_BYTES
        return min(-(-100 * function.min_blocks * block // self.device.shared_bytes_per_sm), 100)

    def _resident_clusters(self, variant: StoredVariant, index: int, size: int) -> int:
        """At one block to an SM, so that what fits here fits with any shared memory."""
        function, handle = variant.plan.functions[index], self.load(variant)[index]
        if (handle, size) not in self._clusters:
            shape, limit = (size, 1, 1), shared_limit(self.device, function)
            probe = Launch("", shape, function.block, limit, {"cluster": shape}, [], [])
            with self.made_current():
                status, count = self.cuda.api.cuOccupancyMaxActiveClusters(
                    self.cuda.api.CUfunction(handle), self.cuda.launch_config(probe, 0, pdl=False)
                )
            if status and status != _INVALID_CLUSTER_SIZE:
                raise self.cuda.error(status, f"Loading {variant}: cuOccupancyMaxActiveClusters")
            self._clusters[handle, size] = 0 if status else count
        return self._clusters[handle, size]

    def active_clusters(self, variant: StoredVariant, size: int) -> int:
        """How many clusters of `size` blocks are resident at once."""
        if size == 1:
            return self.device.sm_count or 0
        if not variant.plan.functions:
            raise BundleError(f"{variant} asks for active clusters, but launches nothing.")
        return self._resident_clusters(variant, 0, size) if size <= self._cluster_cap() else 0

    def _cluster_cap(self) -> int:
        return cluster_cap() if self.device.capability[0] >= 9 else 1

    def max_cluster(self, variant: StoredVariant) -> int:
        sites = variant.plan.host.sites
        clustered = {s.function for s in sites if any(a[0] == CLUSTER for a in s.attributes)}
        for size in range(self._cluster_cap(), 1, -1):
            if all(self._resident_clusters(variant, index, size) for index in clustered):
                return size
        return 1

    def encode(self, tensor_map: AnyMap) -> Sequence[int]:
        return self.cuda.encode(tensor_map, self.mends_tensor_maps)

    def launch(
        self, variant: StoredVariant, launches: list[Launch], stream: int, pdl: bool
    ) -> None:
        functions = variant.plan.functions
        loaded = zip(functions, self.load(variant), strict=True) if launches else ()
        by_name = {function.name: (handle, function.workspace) for function, handle in loaded}
        uses_pdl = pdl and self.has_pdl
        for done, launch in enumerate(launches):
            handle, workspace = by_name[launch.function]
            if workspace:
                status = self.cuda.launch_with_workspace(
                    handle, launch, stream, uses_pdl, workspace
                )
            else:
                status = self.cuda.launch(handle, launch, stream, uses_pdl)
            if status:
                raise self.cuda.launch_error(status, variant, done)
