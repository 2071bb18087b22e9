"""Answers a kernel's questions about the GPU from the spec's `device` key, since none is present.

Only a worker's own process is patched. The carveout is left out: the runtime computes that from the
real device.
"""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from numbers import Integral
from types import ModuleType
from typing import Any

from cuda.bindings import driver, runtime
from cutlass.utils import HardwareInfo

from runtime._formats.interpreter import MAX_CLUSTER
from runtime._formats.targets import Target

from .._errors import VariantError

_EXAMPLES = {
    "sm_count": 132,
    "l2_bytes": 52428800,
    "shared_bytes_per_block": 232448,
    "shared_bytes_per_sm": 233472,
}
_TORCH_PROPERTIES = {
    "multi_processor_count": "sm_count",
    "L2_cache_size": "l2_bytes",
    "shared_memory_per_block_optin": "shared_bytes_per_block",
    "shared_memory_per_multiprocessor": "shared_bytes_per_sm",
}
_RUNTIME_PROPERTIES = {
    "multiProcessorCount": "sm_count",
    "l2CacheSize": "l2_bytes",
    "sharedMemPerBlockOptin": "shared_bytes_per_block",
    "sharedMemPerMultiprocessor": "shared_bytes_per_sm",
}
_ATTRIBUTES = {
    16: "sm_count",
    38: "l2_bytes",
    97: "shared_bytes_per_block",
    81: "shared_bytes_per_sm",
}
_MAJOR, _MINOR = 75, 76
# What a missing GPU looks like from the libraries that are not patched.
_NO_GPU_WORDS = (
    *("libcuda", "cudaErrorInsufficientDriver", "CUDA_ERROR_NO_DEVICE", "cudaErrorNoDevice"),
    *("not compiled with CUDA", "no NVIDIA driver", "No CUDA GPUs", "CUDA_ERROR_NOT_INITIALIZED"),
)
_HOW_TO_ANSWER = (
    "Builds use no GPU. The spec's `device` key answers for sm_count, l2_bytes, "
    "shared_bytes_per_block, shared_bytes_per_sm and active_clusters, `env` sets a library's own "
    "override, and a scalar with `value: sm_count` or `value: active_clusters(N)` is filled in at "
    "run time."
)


def advice_for(error_text: str) -> str:
    if any(word in error_text for word in _NO_GPU_WORDS):
        return f"\nThe kernel asks for a GPU while it is traced. {_HOW_TO_ANSWER}"
    return ""


class DeviceAnswers:
    def __init__(self, target: Target, facts: dict[str, int], clusters: dict[int, int]) -> None:
        self._target = target
        self._clusters = clusters
        self._facts = facts
        self.unanswered = ""  # kept, since a library may catch the error and guess

    def _refuse(self, question: str, remedy: str) -> VariantError:
        self.unanswered = f"the kernel asks the GPU for {question} while it is traced. {remedy}"
        return VariantError(self.unanswered)

    def fact(self, name: str) -> int:
        if name not in self._facts:
            raise self._refuse(
                f"its {name}",
                f"Builds use no GPU: say what to assume, as in `device: {{{name}: "
                f"{_EXAMPLES[name]}}}`. It is recorded, and checked at load.",
            )
        return self._facts[name]

    def _active_clusters(self, cluster_size: Any, stream: Any = None) -> int:
        if not isinstance(cluster_size, Integral) or not 1 <= int(cluster_size) <= MAX_CLUSTER:
            raise self._refuse(
                f"its active clusters of size {cluster_size}",
                f"Ask for a fixed size from 1 to {MAX_CLUSTER}.",
            )
        if (size := int(cluster_size)) in self._clusters:
            return self._clusters[size]
        if size == 1 and "sm_count" in self._facts:
            return self._facts["sm_count"]
        example = self._facts.get("sm_count", _EXAMPLES["sm_count"]) // size
        raise self._refuse(
            f"its active clusters of size {size}",
            f"Say what to assume, as in `device: {{active_clusters: {{{size}: {example}}}}}`. A "
            "GPU that differs refuses the variant, and even GPUs of one model can. A scalar "
            f"argument with `value: active_clusters({size})` serves them all.",
        )

    def _attribute(self, key: Any, _device: Any = 0) -> int:
        if int(key) in (_MAJOR, _MINOR):
            return self._target.major if int(key) == _MAJOR else self._target.minor
        if int(key) not in _ATTRIBUTES:
            raise self._refuse(str(getattr(key, "name", key)), _HOW_TO_ANSWER)
        return self.fact(_ATTRIBUTES[int(key)])

    def install(self) -> None:
        HardwareInfo.__init__ = lambda *_, **__: None
        HardwareInfo.get_device_multiprocessor_count = lambda _: self.fact("sm_count")
        HardwareInfo.get_l2_cache_size_in_bytes = lambda _: self.fact("l2_bytes")
        HardwareInfo.get_max_active_clusters = self._active_clusters
        success, fine = driver.CUresult.CUDA_SUCCESS, runtime.cudaError_t.cudaSuccess
        properties = self._properties(_RUNTIME_PROPERTIES)
        for module, name, answer in (
            (driver, "cuInit", lambda flags: (success,)),
            (driver, "cuDeviceGet", lambda ordinal: (success, driver.CUdevice(0))),
            (driver, "cuDeviceGetAttribute", lambda *args: (success, self._attribute(*args))),
            (runtime, "cudaGetDevice", lambda: (fine, 0)),
            (runtime, "cudaDeviceGetAttribute", lambda *args: (fine, self._attribute(*args))),
            (runtime, "cudaGetDeviceProperties", lambda device: (fine, properties)),
        ):
            setattr(module, name, _unless_from_dsl(answer, getattr(module, name)))
        if "torch.cuda" in sys.modules:
            self._patch_torch(sys.modules["torch.cuda"])
        else:
            sys.meta_path.insert(0, _AfterImport("torch.cuda", self._patch_torch))

    def _properties(self, facts: dict[str, str]) -> Any:
        answers = self

        class Properties:
            major, minor = answers._target.major, answers._target.minor
            warp_size = warpSize = 32

            def __getattr__(self, name: str) -> int:
                if name.startswith("__"):
                    raise AttributeError(name)
                if name not in facts:
                    raise answers._refuse(f"the property '{name}'", _HOW_TO_ANSWER)
                return answers.fact(facts[name])

        return Properties()

    def _patch_torch(self, cuda: Any) -> None:
        properties = self._properties(_TORCH_PROPERTIES)
        cuda.get_device_properties = lambda device=None: properties
        cuda.get_device_capability = lambda device=None: (properties.major, properties.minor)
        cuda.current_device = lambda: 0


def _unless_from_dsl(answer: Callable[..., Any], original: Callable[..., Any]) -> Any:
    """The DSL copes without a GPU, and must not come to think that it has one."""

    def query(*args: Any, **kwargs: Any) -> Any:
        from_dsl = sys._getframe(1).f_globals.get("__name__", "").startswith("cutlass.")
        return (original if from_dsl else answer)(*args, **kwargs)

    return query


class _AfterImport(importlib.abc.MetaPathFinder):
    """Importing torch takes seconds, so it is patched only if the kernel imports it."""

    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._patch = patch

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(fullname)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
