"""Each function of builder.device, through the kernels of tests/kernels/device."""

import pytest

torch = pytest.importorskip("torch")

import runtime  # noqa: E402
from tests.gpu.support import (  # noqa: E402
    DTYPES,
    Guarded,
    all_patterns,
    assert_within,
    poisoned,
    random,
    variants_of,
)


@pytest.fixture(scope="module")
def kernels(prebuilt):
    return runtime.load(prebuilt("device"))


def whole_numbers(*shape, dtype):
    return torch.randint(-8, 8, shape, device="cuda").to(dtype)


def padded(matrix, rows, columns):
    return torch.nn.functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix)))


@pytest.mark.parametrize("n", [4, 1024, 2564])
def test_a_vector_is_converted_up_to_its_end(kernels, n):
    for params, kernel in variants_of(kernels["convert_vector"]):
        source, target = (DTYPES[name] for name in params["types"])
        src, dst = random(n, dtype=source), poisoned(n + 1024, dtype=target)
        kernel(src, dst[:n])
        assert torch.equal(dst[:n], src.to(target)) and dst[n:].isnan().all()


def test_threads_and_tma_agree_on_each_swizzle_and_edges_are_zeros(kernels):
    for params, kernel in variants_of(kernels["pad_tile"]):
        dtype, columns = DTYPES[params["dtype"]], params["columns"]
        src = Guarded(45, columns - 8, dtype).view.normal_()
        dst, wide = poisoned(64, columns, dtype=dtype), poisoned(64, columns, dtype=torch.float32)
        kernel(src, dst, wide)
        assert torch.equal(dst, padded(src, 64, columns)) and torch.equal(wide, dst.float())


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_bulk_copies_and_additions(kernels, dtype):
    src, dst = whole_numbers(30, 520, dtype=dtype), poisoned(30, 520, dtype=dtype)
    total = torch.ones(520, device="cuda", dtype=dtype)
    kernels["copy_and_add_rows"](src, dst, total)
    assert torch.equal(dst, src) and torch.equal(total.double(), 1 + src.double().sum(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("start", "stop"), [(0, 1), (0, 100), (7, 40), (50, 50), (99, 100)])
def test_ragged_tma_stops_at_the_end_of_its_run(kernels, dtype, start, stop):
    src, total = (whole_numbers(100, 72, dtype=dtype) for _ in range(2))
    whole, expected = poisoned(128, 72, dtype=dtype), total.clone()
    expected[start:stop] += src[start:stop]
    kernels["add_run"](src, whole, total, start, stop)
    assert torch.equal(whole, padded(src[start:stop], 128, 72)) and torch.equal(total, expected)


def test_gathered_tiles_multiply_through_ldmatrix_and_stmatrix(kernels):
    for params, kernel in variants_of(kernels["gathered_product"]):
        table, b, picked = random(200, 56), random(16, 64), poisoned(64, 64)
        indices = torch.randint(200, (50,), device="cuda", dtype=torch.int32)
        expected = padded(table[indices, 8:], 64, 64)
        indices[3], indices[4], expected[3:5] = -1, 200, 0
        if not params["by_rows"]:
            table, expected = table.T, expected.T
        c = random(64, 16, dtype=DTYPES[params["sums"]])
        exact = c.double() + expected.double() @ b.double().T
        kernel(table, indices, b, c, picked)
        assert torch.equal(picked, expected), params
        assert_within(c, exact, 64, params)


def reduced(kind, values):
    mean, peak = values.mean(-1), values.amax(-1)
    count = torch.full_like(mean, values.shape[-1])
    fields = {
        "SUM": [values.sum(-1)],
        "MAX": [peak],
        "MOMENTS": [count, mean, values.var(-1, correction=0) * count],
        "LOG_SUM_EXP": [peak, (values - peak[:, None]).exp().sum(-1)],
    }
    return torch.stack(fields[kind], -1)[:, None]


def test_reductions_reach_every_thread_of_partial_warps_and_clusters(kernels):
    for params, kernel in variants_of(kernels["reduce"]):
        values = random(*params["size"], dtype=torch.float32) - 9
        values[-1, -1] = -2  # The last lane has the maximum, and padding with 0 would beat it.
        out = poisoned(*values.shape, 2, 3, dtype=torch.float32)
        kernel(values, out)
        for level, group in enumerate([values, values.view(1, -1)]):
            exact = reduced(params["kind"], group.double())
            found = out[:, :, level, : exact.shape[-1]]
            assert_within(found, exact, 2 * exact.abs(), params)
            assert (found == found[: len(group), :1]).all()


def any_words(*shape):
    return torch.randint(-(2**31), 2**31 - 1, shape, device="cuda", dtype=torch.int32)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_words_move_by_each_kind_of_access(kernels, count):
    src, dst = any_words(128 * count), any_words(3, 128 * count)
    kernels["copy_words"].select(multicast=False)(src, dst)
    assert (dst[:2] == src).all() and torch.equal(dst[2, ::count], src[::count])


@pytest.mark.parametrize("count", [1, 2, 4])
def test_words_pass_between_lanes_and_blocks(kernels, count):
    src, dst = any_words(5, 128, count), any_words(5, 128, count)
    kernels["rotate_words"](src, dst)
    assert torch.equal(dst, src.view(5, 4, 32, count).roll((1, -1), (0, 2)).view_as(src))


@pytest.mark.parametrize("filler", [0, 0x3F80, -0x7FFF])
def test_every_bf16_pattern_in_every_place_of_a_fragment(kernels, filler):
    bits = torch.full((8, 1 << 16, 8), filler, device="cuda", dtype=torch.int16)
    for place in range(8):
        bits[place, :, place] = all_patterns().view(torch.int16)
    bits = bits.view(-1, 8)
    cleaned, wide = poisoned(*bits.shape), poisoned(*bits.shape, dtype=torch.float32)
    ready = any_words(len(bits), 2)
    kernels["inspect_fragments"](bits.view(torch.bfloat16), cleaned, ready, wide)
    assert torch.equal(cleaned.view(torch.int16), bits.where(bits != -0x8000, 0))
    assert torch.equal(ready[:, 0], (bits != -0x8000).all(1).int())
    assert torch.equal(ready[:, 1], (bits.view(torch.int32) != -(2**31)).all(1).int())
    assert torch.equal(wide.view(torch.int32), bits.int() << 16)


def test_a_grid_signals_to_every_copy_and_can_do_so_again(kernels):
    copies, state = any_words(2, 1 + 300 * 128), torch.zeros(4, dtype=torch.int32, device="cuda")
    table = torch.tensor([copies[0].data_ptr(), copies[1].data_ptr(), 0], device="cuda")
    expected = torch.arange(copies.shape[1], device="cuda")
    for number in (7, 8):
        state[0] = expected[0] = number
        kernels["store_and_signal"].select(transport="peers")(table, state, alarm=0, blocks=300)
        assert (copies == expected).all()
