"""What test_sanitizer.py runs under compute-sanitizer: small calls, on tensors of exact size."""

import sys

import torch

import runtime
from tests.gpu import collective_runs, gemms, rows
from tests.gpu.collective_cases import CASES
from tests.gpu.decoding import decode_kernels  # noqa: F401
from tests.gpu.gemvs import gemv_kernels  # noqa: F401
from tests.gpu.support import DTYPES, poisoned, random, variants_of


def row_kernel(bundle, name):
    for params, kernel in variants_of(bundle[name], dtype="bf16"):
        if params.get("early_weight") or params.get("biased") is False:
            continue
        count = rows.counts_for(params, [3])[0]
        for width in rows.widths_for(params, rows.FEW_WIDTHS[params["form"]]):
            x, out, total = (random(count, width) for _ in range(3))
            rows.check(kernel, params, x, out, total)
            if params["form"] in ("odd", "unaligned", "one_block"):  # x, unlike the rest
                x = random(count * width + 1)[1:].view(count, width)
                rows.check(kernel, params, x, out, total)


def gemm_kernels(bundle):
    for params, kernel in variants_of(bundle["gemm_split_k"], dtype="bf16", biased=True):
        for k in (72, 1096):
            gemms.check_dense(kernel, params, 13, 72, k, gemms.Exact)
    chosen = variants_of(bundle["gemm"], dtype="bf16", biased=True, tile=None)
    for params, kernel in chosen + variants_of(bundle["gemm_swiglu"], dtype="bf16"):
        for m, k in ((13, 1096), (300, 1096), (13, 8200)):  # The last has more steps than stages.
            gemms.check_dense(kernel, params, m, 72, k, gemms.Exact)
    for params, kernel in variants_of(bundle["grouped_gemm"], dtype="bf16"):
        gemms.check_grouped(kernel, params, [0, 130, 1], 72, 456, spare=0, kind=gemms.Exact)


def gemm_tiles(bundle):
    forced = bundle["forced_gemm"]
    folded = {"groups": 2, "swapped": 1, "high": 1, "wide": 1, "parts": 1, "folds": 2}
    for result, slabs in {"rounded": 4, "biased": 5, "unrounded": 4, "gated": 5}.items():
        gemms.check_forced_tiles(forced, result, 5, gemms.Exact, most=200)
        tile = folded | {"slabs": slabs, "most_clusters": 1}
        gemms.check_forced(forced, result, 90, 264, 72, gemms.Exact, **tile)


def tile_copy(bundle):
    for params, kernel in variants_of(bundle["tile_copy"]):
        source = random(70, 264, dtype=DTYPES[params["dtype"]])
        kernel(source, copied := torch.empty_like(source))
        assert torch.equal(copied, source)


def collectives(bundle):
    """In phases: the sanitizer runs one kernel at a time, so none may wait for a later one."""
    for make in CASES.values():
        case = make()
        shots = {"one_shot_tokens": 2} if case.kind.__name__.startswith("AllReduce") else {}
        with collective_runs.simulated(bundle, case, 2, 3, **shots) as operation:
            for m in (2, 3):
                collective_runs.call_and_check(operation, case, m)


def overrun(bundle):
    """The control for memcheck: a tensor that claims more rows than it has."""
    x = random(1, 4096)
    bundle["softmax"](runtime.Tensor(x.data_ptr(), "bf16", (2, 4096)), poisoned(2, 4096))


def race(bundle):
    """The control for racecheck."""
    bundle["race"](torch.empty(64, dtype=torch.int32, device="cuda"))


def outside_mask(bundle):
    """The control for synccheck."""
    bundle["outside_mask"](torch.empty(32, dtype=torch.int32, device="cuda"))


if __name__ == "__main__":
    path, job, *arguments = sys.argv[1:]
    globals()[job](runtime.load(path), *arguments)
    torch.cuda.synchronize()
