"""A sample of the default build, since the whole of it would take half of CI's time."""

import shutil

import yaml

from tests.support.arrays import raw
from tests.support.commands import ROOT

ROW_KERNELS = ["rmsnorm", "layernorm", "softmax", "cross_entropy"]
# The row kernels keep every form, with another dtype on each target.
ROW_DTYPES = {80: "f32", 90: "bf16", 100: "f16", 120: "bf16"}
_ROWS = " or ".join(f"(sm == {sm} and dtype == {dtype})" for sm, dtype in ROW_DTYPES.items())
_CONDITIONS = {
    "rmsnorm": [
        f"(hidden == 0 and ({_ROWS})) or (hidden == 4096 and sm == 90)",  # as the examples use
        "not early_weight or (hidden == 0 and not fused)",
        "weight_dtype == dtype or (sm == 90 and not fused)",
    ],
    "layernorm": [
        _ROWS,
        "biased == fused",
        "not early_weight or fused",
        "weight_dtype == dtype or biased",
    ],
    "softmax": [_ROWS],
    "cross_entropy": [_ROWS],
    "gemm": ["dtype == f16", "not early_weight", "not (biased and f32_out)"],
    "gemm_swiglu": ["dtype == f16"],
    "gemv": ["dtype == bf16", "not early_weight"],
    "gemv_swiglu": ["dtype == bf16", "not early_weight"],
    "gemm_split_k": ["dtype == bf16", "not early_weight"],
    "grouped_gemm": ["dtype == bf16"],
    "tail_project": ["world == 4"],
}


def row_arguments(name, dtype, m, n):
    x, out = (raw(dtype, m, n, offset=far << 48) for far in (1, 2))  # They may span terabytes.
    if name == "cross_entropy":
        return x, raw("i64", m), raw("f32", m)
    return x, *([raw(dtype, n)] if "norm" in name else []), out


def narrow_default_build(specs):
    """Rewrites a copy of specs/."""
    for path in specs.rglob("*.yaml"):
        documents = list(yaml.safe_load_all(path.read_text()))
        chosen = [spec for spec in documents if spec["name"] in _CONDITIONS]
        for spec in chosen:
            own = spec.get("default_build", [])
            spec["default_build"] = [own] if isinstance(own, str) else list(own)
            spec["default_build"] += _CONDITIONS[spec["name"]]
        if chosen:
            path.write_text(yaml.safe_dump_all(documents, sort_keys=False))


def sampled_specs(folder):
    shutil.copytree(ROOT / "specs", folder, ignore=shutil.ignore_patterns("__pycache__"))
    narrow_default_build(folder)
    return folder
