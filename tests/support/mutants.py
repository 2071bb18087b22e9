"""Builds the all-reduce with one safeguard taken out, to show that the tests would notice.

    python -m tests.support.mutants FOLDER

The one with no deadline is for benchmarks/collectives.py, which measures what the deadline costs.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import yaml

from tests.support.commands import ROOT, run_builder

ENDLESS = """
@cute.jit
def endless(look, missing, link, sound):
    while missing != 0:
        missing = look()
    return Int32(0)
epochs._await = endless
"""
PATCHES = {
    "no_cleaning": "lamport.restore = lambda *arguments: None",
    "no_zero_removal": "lamport.without_negative_zeros = tuple",
    "no_pdl_wait": "pdl.wait = lambda: None",
    "no_polling": "epochs._await = lambda look, missing, link, sound: missing * 0",
    "no_deadline": ENDLESS,
}


def build(name, out):
    timed = name == "no_deadline"
    world, consumer = (8, "all_reduce_norm") if timed else (2, "lamport_copy")
    with tempfile.TemporaryDirectory() as scratch:
        ignored = shutil.ignore_patterns("*.yaml", "__pycache__")
        folder = shutil.copytree(ROOT / "specs/collectives", Path(scratch, "specs"), ignore=ignored)
        with (folder / "common.py").open("a") as source:
            source.write(f"\nfrom builder.device import epochs, lamport, pdl\n{PATCHES[name]}\n")
        conditions = {
            "lamport_publish": f"world == {world} and transport == 'peers' and not routed",
            consumer: f"sources == {world} and transport == 'peers'",
        }
        specs = [
            spec | {"default_build": conditions[spec["name"]], "pdl_without_wait": True}
            for spec in yaml.safe_load_all((ROOT / "specs/collectives/lamport.yaml").read_text())
            if spec["name"] in conditions
        ]
        (folder / "mutant.yaml").write_text(yaml.safe_dump_all(specs, sort_keys=False))
        run_builder("build", folder, "--target", "sm_90a", "--out", out / name)


if __name__ == "__main__":
    for mutant in PATCHES:
        build(mutant, Path(sys.argv[1]).resolve())
