"""Bundles of any size, made from one real variant by giving each copy its own range of a dim."""

import random
from dataclasses import replace
from pathlib import Path

import runtime
from builder._bundle.contents import Contents, Part, read_contents
from runtime._formats.index import Axis
from runtime._formats.plan import read_plan
from runtime._formats.schema import parse_json, to_json
from runtime._formats.store import content_hash
from runtime._formats.tuning_table import Winner, encode_table

DIM, FEATURES = "m", ("x.shape[0]", "out.shape[0]")
HIDDEN = 2048
TUNED_GPU = "Synthetic H100"
_PARAMS = {"dtype": "bf16", "hidden": HIDDEN, "fused": False, "early_weight": False, "threads": 256}
_LOW, _HIGH = 1234567, 7654321


def write_synthetic(source: Path, out: Path, kernels: int, variants: int, rows: int = 1) -> Path:
    """Copies of rmsnorm, named k0, k1 and so on. Variant i takes the ith run of `rows` sizes."""
    parts = read_contents(source).parts
    real = next(p for p in parts if p.kernel == "rmsnorm" and str(p.target) == "sm_90a")
    entry = next(entry for entry in real.entries if _PARAMS.items() <= entry.params.items())
    plan = read_plan(parse_json(real.read("plans", entry.plan)))
    dims = [d._replace(min=_LOW, max=_HIGH) if d.name == DIM else d for d in plan.signature.dims]
    template = to_json(plan._replace(signature=plan.signature._replace(dims=tuple(dims))))
    files, entries = {entry.cubin: real.read("cubins", entry.cubin)}, []
    for index in range(variants):
        low, high = index * rows + 1, (index + 1) * rows
        content = template.replace(b"%d" % _LOW, b"%d" % low).replace(b"%d" % _HIGH, b"%d" % high)
        files[digest := content_hash(content)] = content
        box = entry.box | dict.fromkeys(FEATURES, (low, high))
        entries.append(
            entry._replace(
                params={"run": index}, order=index, box=box, plan=digest, hash=digest[:32]
            )
        )
    interface = real.interface._replace(axes=(Axis("run", "tune", None, ()),), decided_by={})
    part = Part(
        "",
        real.target,
        interface,
        real.provenance,
        tuple(entries),
        lambda folder, h: files.get(h) or real.read(folder, h),
    )

    def named(name: str) -> Part:
        sources = {f"{name}.yaml": content_hash(name.encode())}
        return replace(part, kernel=name, provenance=real.provenance._replace(sources=sources))

    for name, read in Contents([named(f"k{n}") for n in range(kernels)]).files().items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(read())
    return out


def write_table(source: Path, path: Path, entries: int) -> Path:
    """Random times for the rivals of the real rmsnorm, at each number of rows from 1."""
    axes = {axis: value for axis, value in _PARAMS.items() if axis != "threads"}
    variants = runtime.load(source)["rmsnorm"].select(**axes).variants
    rivals = [variant.hash for variant in variants if variant.target == "sm_90a"]
    generator, winners = random.Random(0), []
    for rows in range(1, entries + 1):
        times = {rival: round(generator.uniform(2, 9), 3) for rival in rivals}
        best = min(times, key=times.__getitem__)
        winners.append(Winner("rmsnorm", TUNED_GPU, best, {FEATURES[0]: rows}, times))
    path.write_bytes(encode_table(winners))
    return path
