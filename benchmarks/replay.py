"""Compares replay with the JIT on tests/gpu/library_program.py. It needs a GPU and the libraries.

python -m benchmarks.replay FOLDER [--parts N]  # from the top of the repository
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

PROGRAM = "tests.gpu.library_program"
BARE_DSL = ("without_tvm_ffi", "direct_call", "with_workspaces")  # No disk cache has these.
CUBINET = (sys.executable, "-m", "cubinet")


def read_reports(stem):
    paths = sorted(stem.parent.glob(f"{stem.name}.*.json"))
    return {name: case for path in paths for name, case in json.loads(path.read_text()).items()}


def run_program(stem, parts, start=(), env=None, without=""):
    """In `parts` processes at once, each with a share of the cases."""
    one = '"$0" -m "$1" "$2" --part "$n/$3" --without "$4"'
    line = f"for n in $(seq 0 $(($3 - 1))); do {one} & done; wait"
    command = [*start, "sh", "-c", line, sys.executable, PROGRAM, stem, parts, without]
    subprocess.run(list(map(str, command)), check=True, env=os.environ | (env or {}))
    return read_reports(stem)


def capture_and_build(folder, parts):
    """Gives the report of the run that was captured, which is a run under the JIT."""
    start = (*CUBINET, "capture", "--out", folder / "specs", "--")
    report = run_program(folder / "captured", parts, start)
    subprocess.run([*CUBINET, "build", folder / "specs", "--out", folder / "bundle"], check=True)
    return report


def strictly(folder):
    return (*CUBINET, "run", folder / "bundle", "--strict", "--")


def disk_caches(folder):
    return {
        "QUACK_CACHE_DIR": str(folder / "quack"),
        "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": str(folder / "flash"),
    }


def print_table(reports):
    names = [n for n in reports["replay"] if all("bits" in r.get(n, {}) for r in reports.values())]
    print(f"{'ms for the first call':34}", *(f"{label:>9}" for label in reports))
    cached = [name for name in names if name not in BARE_DSL]
    groups = [(f"the libraries' {len(cached)}", cached), (f"all {len(names)}", names)]
    for label, group in [*((name, [name]) for name in names), *groups]:
        sums = [sum(report[name]["first"] for name in group) for report in reports.values()]
        print(f"{label:34}", *(f"{seconds * 1e3:9.1f}" for seconds in sums))
        if len(group) > 1:
            cold, warm, ours = sums
            print(f"  replay / cold: 1/{cold / ours:.0f}; replay / warm: {ours / warm:.2f}")


def print_reading_ahead(folder):
    """Replay spends this while the DSL is imported, and so in no first call."""
    script = (
        "import sys, time, cubinet, cutlass; start = time.perf_counter(); "
        "cubinet.replay(sys.argv[1]); print(round(1e3 * (time.perf_counter() - start)))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, folder / "bundle"], text=True)
    print(f"replay's own start, which reads the bundle ahead: {output.strip()} ms")


def first_calls(folder, name):
    """`cold` fills the caches that `warm` reads. `compiled` would time torch.compile."""
    how = {"start": strictly(folder)} if name == "replay" else {"env": disk_caches(folder)}
    return run_program(folder / f"timed-{name}", 1, without="compiled", **how)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an empty one")
    parser.add_argument("--parts", type=int, default=1, help="processes to capture in")
    args = parser.parse_args()
    capture_and_build(folder := args.folder.absolute(), args.parts)
    print_table({name: first_calls(folder, name) for name in ("cold", "warm", "replay")})
    print_reading_ahead(folder)


if __name__ == "__main__":
    main()
