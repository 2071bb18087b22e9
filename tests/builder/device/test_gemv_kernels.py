"""The launches that `gemv` and `gemv_swiglu` plan, on described GPUs, and their PTX."""

import random

import pytest

import runtime
from examples.decode.config import read_config
from examples.decode.model import most_gemv_rows
from tests.support.arrays import raw
from tests.support.checkpoints import write_config
from tests.support.commands import ROOT, run_builder

H100 = runtime.Device("sm_90", sm_count=132)
HALF_SM = 113 << 10


@pytest.fixture(scope="module")
def bundle(sampled_bundle):
    return runtime.load(sampled_bundle)


def operands(m, n, k):
    return raw("bf16", m, k), raw("bf16", n, k, offset=1 << 48)


def planned(kernel, m, n, k, device=H100):
    """Dispatch also holds the launch to the GPU's limits."""
    weight = raw("bf16", k)
    (launch,) = kernel.explain(*operands(m, n, k), norm_weight=weight, device=device).launches
    return launch


@pytest.mark.parametrize("name", ["gemv", "gemv_swiglu"])
def test_the_blocks_fill_the_gpu_in_one_wave(bundle, name):
    draw, found = random.Random(name), set()
    for _ in range(200):
        m, sms = draw.randint(1, 4), draw.choice([8, 114, 132])
        n, k = 16 * int(2 ** draw.uniform(7.1, 18)), 64 * draw.randint(1, min(768 // m, 512))
        launch = planned(bundle[name], m, n, k, runtime.Device("sm_90", sm_count=sms))
        assert launch.grid[0] in ([sms, 2 * sms] if launch.shared_bytes <= HALF_SM else [sms])
        assert launch.shared_bytes > 2 * (m + 1) * k + (16 << 10)
        found.add(launch.grid[0] // sms)
    assert found == {1, 2}


def test_small_weights_leave_room_for_later_kernels(bundle):
    assert planned(bundle["gemv"], 1, 2048, 2048).shared_bytes < HALF_SM // 2


@pytest.mark.parametrize(
    ("sizes", "words"),
    [((5, 8, 64), "at most 4"), ((1, 8, 72), "multiple of 64"), ((4, 8, 12_352), "49152")],
)
def test_a_call_that_does_not_fit_is_refused(bundle, sizes, words):
    with pytest.raises(runtime.CallError, match=words):
        planned(bundle["gemv"], *sizes)


def test_only_the_residual_may_be_the_output(bundle):
    (a, b), other = operands(2, 64, 64), raw("bf16", 2, 64, offset=2 << 48)
    assert bundle["gemv"].supports(a, b, other, other, device=H100)
    assert not bundle["gemv"].supports(a, b, a, other, device=H100)


@pytest.mark.parametrize("k", [264, 320, 12_288, 12_352, 28_672, 2**15, 2**15 + 64])
def test_the_example_knows_its_limits(bundle, tmp_path, k):
    config = read_config(write_config(tmp_path / "config.json", "llama", intermediate_size=k))
    taken = [m for m in range(1, 9) if bundle["gemv"].supports(*operands(m, 8, k), device=H100)]
    assert most_gemv_rows(config) == len(taken)


def test_a_stage_is_released_only_behind_a_fence(tmp_path):
    """Without it, ptxas lets the arrival pass the last read. No run has shown that race."""
    run_builder(
        "build", ROOT / "specs/decode/gemv_swiglu.yaml", "--variant", "dtype=f16", "--ptx", tmp_path
    )
    texts = [path.read_text() for path in tmp_path.rglob("*.ptx")]
    assert len(texts) == 4
    for ptx in texts:
        after_products = ptx.rpartition("mma.sync")[2]
        assert "fence.proxy.async" in after_products[: after_products.index("mbarrier.arrive")]
