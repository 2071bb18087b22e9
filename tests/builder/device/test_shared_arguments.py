"""Which arguments of the shipped kernels may be one tensor."""

import itertools

import pytest

import runtime
from tests.support.arrays import raw

H100 = runtime.Device("sm_90", sm_count=132)
NORM = ["x", "out", "residual", "residual_out"]
SAFE_IN_A_NORM = set(itertools.combinations(NORM, 2)) - {("out", "residual_out")}


@pytest.mark.parametrize(
    ("name", "dtype", "matrices", "vectors", "safe"),
    [
        ("rmsnorm", "bf16", NORM, ["weight"], SAFE_IN_A_NORM),
        ("layernorm", "bf16", NORM, ["weight", "bias"], SAFE_IN_A_NORM),
        ("softmax", "bf16", ["x", "out"], [], {("x", "out")}),
        ("tile_copy", "bf16", ["src", "dst"], [], {("src", "dst")}),
        ("gemm", "f16", ["a", "b", "out"], [], {("a", "b")}),
    ],
)
def test_only_the_safe_pairs_are_taken(sampled_bundle, name, dtype, matrices, vectors, safe):
    kernel = runtime.load(sampled_bundle)[name]
    given = {key: raw(dtype, 64, 64) for key in matrices} | {key: raw(dtype, 64) for key in vectors}
    taken = {
        (first, second)
        for first, second in itertools.combinations(matrices, 2)
        if kernel.supports(**given | {second: given[first]}, device=H100)
    }
    assert taken == safe
    a_row_on = runtime.Tensor(given[matrices[0]].address + 128, dtype, (64, 64))
    assert not kernel.supports(**given | {matrices[-1]: a_row_on}, device=H100)
