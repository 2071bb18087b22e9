"""Which form takes a row, and whether its launch has room for it. None of this needs a GPU."""

import pytest

import runtime
from tests.support.sampling import ROW_KERNELS, row_arguments

H100 = runtime.Device("sm_90", sm_count=132)
MANY = 100_003
each_kernel = pytest.mark.parametrize("name", ROW_KERNELS)


@pytest.fixture(scope="module")
def bundle(sampled_bundle):
    return runtime.load(sampled_bundle)


def explained(bundle, name, m, n, offset=0, gap=0):
    x, *rest = row_arguments(name, "bf16", m, n)
    x = runtime.Tensor((1 << 48) + offset, "bf16", (m, n), (n + gap, 1))
    why = bundle[name].explain(x, *rest, device=H100)
    return why.variant.params["form"].removesuffix("_vectors"), why.launches[0]


@each_kernel
@pytest.mark.parametrize(
    ("m", "n", "layout", "form"),
    [
        (MANY, 8, {}, "packed"),
        (MANY, 60, {}, "packed"),
        (MANY, 128, {}, "narrow"),
        (MANY, 1001, {}, "odd"),
        (MANY, 64, {"gap": 8}, "narrow"),
        (MANY, 60, {"gap": 4}, "odd"),
        (MANY, 64, {"offset": 2}, "odd"),
        (64, 60, {}, "odd"),
        (64, 64, {}, "narrow"),
        (64, 50_257, {}, "unaligned"),
    ],
)
def test_the_sizes_and_the_layout_choose_the_form(bundle, name, m, n, layout, form):
    assert explained(bundle, name, m, n, **layout)[0] == form


@each_kernel
def test_packed_tiles_start_on_16_bytes_and_cover_every_row(bundle, name):
    for n in set(range(1, 256)) - {128}:
        form, launch = explained(bundle, name, MANY, n)
        lanes, at_once, _ = launch.block
        rows, rest = divmod(launch.shared_bytes, 2 * n)
        assert form == "packed" and lanes * at_once == 128
        assert rest == rows % at_once == rows % 8 == 0
        assert (launch.grid[0] - 1) * rows < MANY <= launch.grid[0] * rows


@each_kernel
def test_odd_rows_share_a_warp_unless_they_are_few(bundle, name):
    blocks = [explained(bundle, name, m, 61, gap=3)[1].block for m in (8, MANY)]
    assert blocks == [(32, 4, 1), (8, 16, 1)]


@pytest.mark.parametrize(
    ("n", "form"),
    [(8, "packed_vectors"), (12, "packed"), (256, "narrow"), (1280, "packed_vectors")],
)
def test_layernorm_packs_whole_vectors_without_ends(bundle, n, form):
    why = bundle["layernorm"].explain(*row_arguments("layernorm", "bf16", MANY, n), device=H100)
    assert why.variant.params["form"] == form


@pytest.mark.parametrize(("n", "block"), [(1032, (64, 2, 1)), (1280, (64, 1, 1))])
def test_rows_of_two_warps_share_a_block_while_they_are_short(bundle, n, block):
    launch = explained(bundle, "softmax", MANY, n)[1]
    assert launch.block == block and launch.grid[0] == -(-MANY // block[1])


def test_an_unaligned_row_waits_in_shared_memory_only_while_it_fits(bundle):
    launches = [explained(bundle, "softmax", 300, n)[1] for n in (262_143, 524_287, 600_001)]
    assert [launch.shared_bytes for launch in launches] == [24 << 10, 56 << 10, 0]
