"""A call whose sizes wrap on the host is refused, and its neighbours give the right numbers."""

import pytest

import runtime
from runtime._formats.operations import signed

torch = pytest.importorskip("torch")

from tests.gpu.support import integers, poisoned, random  # noqa: E402

UNWRITTEN = -7


def words():
    return integers(*[UNWRITTEN] * 3, dtype=torch.int64)


def ones(*shape):
    return torch.ones(shape, device="cuda", dtype=torch.int8)


@pytest.mark.parametrize("shape", [(32768, 131072), (40000, 128256)])
def test_a_tensor_past_2_to_the_32_elements_is_cleared_whole_or_not_at_all(probes, shape):
    narrow, wide = (probes["clear"].select(wide=wide) for wide in (False, True))
    out, rows = ones(*shape), (2**31 - 1) // shape[1]
    with pytest.raises(runtime.CallError, match=r"`m \* n` overflows 32 bits.* as Int64"):
        narrow(out)
    assert out.min().item() == 1
    narrow(out[:rows])
    assert (out[:rows].max().item(), out[rows:].min().item()) == (0, 1)
    wide(out)
    assert out.max().item() == 0


def test_counts_reach_the_kernel_whole_or_not_at_all(probes):
    out = words()
    for scalars in ((65536, 32768, 0), (2**31 - 1, 1, 0), (1, 1, 2**31)):
        with pytest.raises(runtime.CallError, match="overflows 32 bits"):
            probes["counts"](out, *scalars)
    assert out.tolist() == [UNWRITTEN] * 3
    probes["counts"](out, 65535, 32768, 2**31 - 1)
    assert out.tolist() == [65535 * 32768, 512, 2**31 - 1]


@pytest.mark.parametrize("seed", [7, 2**63 + 7, 2**64 - 1])
def test_seeds_wrap_and_a_u64_passes_when(probes, seed):
    out, salt, n = words(), 2**31 - 9, 1000
    probes["seeds"](out, seed, salt, ones(n))
    assert out.tolist() == [
        signed(seed * 6364136223846793005 + n),
        signed(salt * 1664525 + n, 32),
        n * 2654435761 % 2**32,
    ]


@pytest.mark.parametrize("shape", [(1, 1), (7, 1), (64, 64), (46340, 46340), (2**30 + 1, 1)])
def test_a_fast_divider_divides(probes, shape):
    out, dividend = integers(UNWRITTEN, UNWRITTEN), 2**31 - 2
    probes["divider"](out, dividend, ones(1, 1).expand(shape))
    assert tuple(out.tolist()) == divmod(dividend, shape[0] * shape[1])


def test_tma_takes_a_stride_past_2_to_the_32_bytes_and_none_of_2_to_the_40(shipped):
    pitch = 2**31 + 64
    src = torch.empty(pitch + 64, device="cuda", dtype=torch.bfloat16).as_strided(
        (2, 64), (pitch, 1)
    )
    expected, dst = random(2, 64), poisoned(2, 64)
    src.copy_(expected)
    too_far = runtime.Tensor(1 << 20, "bf16", (2, 64), (2**39, 1))
    with pytest.raises(runtime.CallError, match=r"TMA descriptor cannot hold"):
        shipped["tile_copy"](too_far, dst)
    assert dst.isnan().all()
    shipped["tile_copy"](src, dst)
    assert torch.equal(dst, expected)


def test_an_array_in_a_struct_is_indexed_along_its_rows(probes):
    table, out = random(4, 8, dtype=torch.float32), poisoned(1, dtype=torch.float32)
    probes["array_field"](table, out)
    assert out.item() == table[0, 1].item()


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (8, 8)])
def test_a_structs_sizes_are_those_of_each_call(probes, heads, kv_heads):
    q, k = (random(count, dtype=torch.float32) for count in (heads, kv_heads))
    out = integers(*[UNWRITTEN] * heads)
    probes["grouped_heads"](q, k, out)
    assert out.tolist() == [head // (heads // kv_heads) for head in range(heads)]
