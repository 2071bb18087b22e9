"""Time from after `import torch` to the first finished launch, in fresh processes that take turns.

python benchmarks/startup.py [--bundles build/gpu]
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from benchmarks import export_peer  # noqa: E402
from benchmarks.timing import verdict  # noqa: E402

# torch starts CUDA and makes the tensors whoever launches, so that part is timed by itself.
CHILD = """
import sys, time, {imports}
start = time.perf_counter()
shapes = (8, {hidden}), ({hidden},), (8, {hidden})
x, weight, out = (torch.ones(shape, dtype=torch.bfloat16).cuda() for shape in shapes)
out.copy_(torch.zeros(out.shape, dtype=out.dtype))
torch.cuda.synchronize()
ready = time.perf_counter()
{launch}
torch.cuda.synchronize()
done = time.perf_counter()
assert out.cpu().eq(1).all()
print(ready - start, done - ready)
"""
OURS = "import runtime; runtime.load(sys.argv[1])['rmsnorm'](x, weight, out)"
EXPORT = "import tvm_ffi; peer = tvm_ffi.load_module(sys.argv[2]); peer.rmsnorm(x, weight, out)"
# name: (what is imported with torch, the launch). torch 2.13 imports the bindings; 2.11 does not.
CASES = {
    "NVIDIA's export": ("torch", EXPORT),
    "Cubinet": ("torch", OURS),
    "Cubinet, bindings already in": ("torch, cuda.bindings.driver", OURS),
}
TARGETS = {"Cubinet": 0.5, "Cubinet, bindings already in": 0.25}


def run_child(imports: str, launch: str, bundle: Path, peer: Path) -> list[float]:
    source = CHILD.format(hidden=export_peer.HIDDEN, imports=imports, launch=launch)
    command = [sys.executable, "-c", source, str(bundle), str(peer / "rmsnorm.so")]
    env = {**os.environ, "PYTHONPATH": f"{ROOT}:{peer}"}
    result = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True, timeout=300)
    return [1000 * float(word) for word in result.stdout.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundles", type=Path, default=Path("build/gpu"))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    compileall.compile_dir(ROOT / "runtime", quiet=1)  # As pip does for an installed package.
    samples: dict[str, list[list[float]]] = {name: [] for name in CASES}
    with tempfile.TemporaryDirectory() as scratch:
        peer = export_peer.unpack(args.bundles / "peer", Path(scratch))
        for _ in range(args.rounds):
            for name, case in CASES.items():
                samples[name].append(run_child(*case, args.bundles / "shipped", peer))
    print(f"ms, the median of {args.rounds} processes: torch's CUDA start, the launcher, both")
    medians = {}
    for name, runs in samples.items():
        columns = (*zip(*runs, strict=True), list(map(sum, runs)))
        medians[name] = [statistics.median(column) for column in columns]
        print(f"  {name:30}" + "".join(f"{value:9.1f}" for value in medians[name]))
    _, theirs, their_whole = medians.pop("NVIDIA's export")
    for name, (_, ours, our_whole) in medians.items():
        print(f"  {name} / export: {verdict(ours / theirs, TARGETS[name])}")
        print(f"    counting torch's start too: {our_whole / their_whole:.3f}")
    jit = json.loads((args.bundles / "peer/jit_seconds.json").read_text())
    print(
        f"  The JIT, on the build machine: {1000 * jit['import']:.0f} ms to import the DSL, and "
        f"{1000 * jit['rmsnorm']:.0f} ms to compile this kernel"
    )


if __name__ == "__main__":
    main()
