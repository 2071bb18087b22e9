"""Host time for one launch, with torch tensors and every check on, beside the floor and the peers.

    python benchmarks/launch.py [--bundles build/gpu]

`scripts/build-gpu-bundles` makes the bundle and NVIDIA's export, on a machine that has the DSL.
"""

import argparse
import ctypes
import functools
import importlib
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import runtime
import runtime.torch
from benchmarks import export_peer, triton_peers
from benchmarks.gpu_timing import random
from benchmarks.timing import Batch, batch_of, microseconds_per_call, verdict
from runtime._cuda.contexts import find_context
from runtime._kernel import dispatcher_of

CALLS = 300
ARGUMENT_SETS = 10  # no call repeats the one before it
FLOOR, NATIVE, EXPORT = "cuLaunchKernelEx in a C loop", "Cubinet, native", "NVIDIA's TVM-FFI export"
EAGER, ALL_NEW, CUPY = "torch eager", "Cubinet, no call like another", "Cubinet, CuPy arrays"
ALLOCATING, FUNCTIONAL = "Cubinet, three axes in and a new tensor out", "The same as an operator"
OPERATOR, DISPATCHED = "Cubinet, as an operator", "The same through torch's dispatcher"
# The greatest time of a case as a multiple of another's.
TARGETS = {
    "rmsnorm": {
        (NATIVE, FLOOR): 1.12,
        (NATIVE, EXPORT): 0.87,
        (ALLOCATING, EAGER): 0.6,
        (OPERATOR, NATIVE): 1.6,
        (FUNCTIONAL, ALLOCATING): 1.6,
        (CUPY, NATIVE): 2.0,
    },
    "tile_copy": {(NATIVE, FLOOR): 1.15, (NATIVE, EXPORT): 0.90},
}


class Floor:
    """The very launches that the runtime makes, from C, with no work between them."""

    def __init__(self, kernel: runtime.Kernel, sets: list[tuple[Any, ...]], scratch: Path) -> None:
        library = scratch / "floor.so"
        if not library.exists():
            source = Path(__file__).with_name("floor.c")
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
        self._loop = ctypes.CDLL(str(library)).launch_many
        self._loop.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_int, ctypes.c_int]
        context = find_context(torch.cuda.current_device())
        plans = [kernel.explain(*(t for t in tensors if t is not None)) for tensors in sets]
        dispatcher = dispatcher_of(kernel)
        first = dispatcher.read([t for t in sets[0] if t is not None], {})
        self._launch = context.cuda.entry_point("cuLaunchKernelEx", 11060)
        self._function = context.load(dispatcher.decide(first, context).variant)[0]
        stream = torch.cuda.current_stream().cuda_stream
        self._config = context.cuda.launch_config(plans[0].launches[0], stream, pdl=True)
        self._buffers = [
            list(map(ctypes.create_string_buffer, p.launches[0].params)) for p in plans
        ]
        self._lists = [_addresses(buffers) for buffers in self._buffers]
        self._table = _addresses(self._lists)

    def __call__(self) -> None:
        config, sets = self._config.getPtr(), len(self._lists)
        if status := self._loop(self._launch, config, self._function, self._table, sets, CALLS):
            raise RuntimeError(f"the floor's launch failed with {status}")


def _addresses(items: list[Any]) -> Any:
    return (ctypes.c_void_p * len(items))(*map(ctypes.addressof, items))


def _argument_sets(name: str) -> list[tuple[Any, Any, Any]]:
    if name == "rmsnorm":
        hidden = export_peer.HIDDEN
        return [
            (random(8, hidden), random(hidden), random(8, hidden)) for _ in range(ARGUMENT_SETS)
        ]
    return [(random(64, 256), random(64, 256), None) for _ in range(ARGUMENT_SETS)]


def _check_result(name: str, label: str, batch: Batch, sets: list[tuple[Any, Any, Any]]) -> None:
    first, second, third = sets[-1]
    out = third if name == "rmsnorm" else second
    expected = torch.rms_norm(first, second.shape, second, 1e-6) if name == "rmsnorm" else first
    out.fill_(float("nan"))
    batch()
    torch.cuda.synchronize()
    torch.testing.assert_close(out, expected, msg=lambda text: f"{label} is wrong: {text}")


def _other_forms(rmsnorm: runtime.Kernel, sets: list[tuple[Any, Any, Any]]) -> dict[str, Batch]:
    import cupy

    calls, operator = sets * (CALLS // ARGUMENT_SETS), runtime.torch.register(rmsnorm)
    dispatch = torch._C._get_operation_overload("cubinet::rmsnorm", "")[0]
    halves = [
        (x.half(), weight.half(), out.half()) for x, weight, out in sets
    ]  # NumPy has no bf16.
    arrays = [tuple(map(cupy.from_dlpack, call)) for call in halves]
    cases = {
        OPERATOR: batch_of(operator, calls),
        DISPATCHED: batch_of(dispatch, calls),
        CUPY: batch_of(rmsnorm, arrays * (CALLS // ARGUMENT_SETS)),
    }
    for label, batch in cases.items():
        _check_result("rmsnorm", label, batch, halves if label == CUPY else sets)
    batched = [(x.view(2, 4, -1), weight, None) for x, weight, _ in calls]
    for function in (rmsnorm, operator):
        assert torch.equal(function(*batched[-1][:2]).flatten(0, 1), sets[-1][2])
    return cases | {
        ALL_NEW: _never_repeating(rmsnorm, sets),
        ALLOCATING: batch_of(rmsnorm, batched),
        FUNCTIONAL: batch_of(operator, batched),
        EAGER: batch_of(torch.rms_norm, [(x, weight.shape, weight) for x, weight, _ in batched]),
    }


def _never_repeating(rmsnorm: runtime.Kernel, sets: list[tuple[Any, Any, Any]]) -> Batch:
    """Each call has an `eps` of its own, so the launcher can remember none."""
    calls = sets * (CALLS // ARGUMENT_SETS)
    steps = itertools.count(1e-6, 1e-15)

    def batch() -> None:
        for (x, weight, out), eps in zip(calls, steps, strict=False):
            rmsnorm(x, weight, out, None, None, eps)

    return batch


def measure(name: str, bundle: Path, peer: Path, rounds: int) -> dict[str, float]:
    sets = _argument_sets(name)
    calls = sets * (CALLS // ARGUMENT_SETS)
    native = runtime.load(bundle, evaluator="native")[name]
    exported = importlib.import_module("tvm_ffi").load_module(str(peer / f"{name}.so"))
    functions: dict[str, Callable[..., object]] = {
        NATIVE: native,
        "Cubinet, Python": runtime.load(bundle, evaluator="python")[name],
        EXPORT: getattr(exported, name),
        "Triton": getattr(triton_peers, name),
    }
    cases: dict[str, Batch] = {FLOOR: Floor(native, sets, peer)}
    cases |= {label: batch_of(function, calls) for label, function in functions.items()}
    side = functools.partial(native, stream=torch.cuda.Stream())
    cases["Cubinet, on another stream"] = batch_of(side, calls)
    for label, batch in cases.items():
        _check_result(name, label, batch, sets)
    if name == "rmsnorm":
        cases |= _other_forms(native, sets)
    else:
        cases[EAGER] = batch_of(torch.Tensor.copy_, [(dst, src, None) for src, dst, _ in calls])
    return microseconds_per_call(cases, CALLS, rounds, torch.cuda.synchronize)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundles", type=Path, default=Path("build/gpu"))
    parser.add_argument("--rounds", type=int, default=101)
    parser.add_argument("--grad-mode", action="store_true", help="instead of inference mode")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"µs of host time for each call: the median of {args.rounds} batches of {CALLS}")
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode(not args.grad_mode):
        peer = export_peer.unpack(args.bundles / "peer", Path(scratch))
        sys.path.insert(0, str(peer))
        for name, targets in TARGETS.items():
            times = measure(name, args.bundles / "shipped", peer, args.rounds)
            print(f"\n{name}")
            for label, time in times.items():
                print(f"  {label:44} {time:8.2f}  {time / times[FLOOR]:6.2f}x the floor")
            for (case, peer_case), target in targets.items():
                print(f"  {case} / {peer_case}: {verdict(times[case] / times[peer_case], target)}")


if __name__ == "__main__":
    main()
