"""Views, graphs and empty batches, on rmsnorm and tile_copy."""

import pytest

import runtime

torch = pytest.importorskip("torch")

from tests.gpu.support import (  # noqa: E402
    DTYPES,
    Guarded,
    assert_rounded_from,
    captured,
    poisoned,
    random,
    rmsnorm_reference,
)


def test_rmsnorm_updates_a_residual_in_place(shipped):
    x, weight, residual, out = random(9, 7168), random(7168), random(9, 7168), poisoned(9, 7168)
    total = x + residual
    shipped["rmsnorm"](x, weight, out, residual=residual, residual_out=residual, eps=1e-5)
    assert torch.equal(residual, total)
    assert_rounded_from(out, rmsnorm_reference(total, weight, 1e-5))


@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize("shape", [(1, 8), (64, 128), (31, 40), (200, 1000), (1025, 4104)])
def test_tile_copy_is_exact(shipped, dtype, shape):
    src, dst = random(*shape, dtype=dtype), Guarded(*shape, dtype)
    shipped["tile_copy"](src, dst.view)
    assert torch.equal(dst.view, src)
    dst.assert_intact()


def test_a_chain_replays_from_a_graph_with_new_data(shipped):
    x, weight = random(33, 4096), random(4096)
    copy, once, twice = (poisoned(33, 4096) for _ in range(3))

    def chain():
        shipped["tile_copy"](x, copy)
        shipped["rmsnorm"](copy, weight, once)
        shipped["rmsnorm"].select(early_weight=True)(once, weight, twice)

    graph = captured(chain)
    for _ in range(3):
        x.copy_(random(33, 4096))
        for output in (copy, once, twice):
            output.fill_(float("nan"))
        graph.replay()
        assert_rounded_from(once, rmsnorm_reference(x, weight))
        assert_rounded_from(twice, rmsnorm_reference(once, weight))


def test_rows_past_2_to_the_31_elements(shipped):
    rows, hidden = (1 << 31) // 8192 + 5, 8192
    x = torch.empty(rows, hidden, device="cuda", dtype=torch.bfloat16).normal_()
    weight, out = random(hidden), poisoned(rows, hidden)
    shipped["rmsnorm"](x, weight, out)
    for part in (slice(0, 4), slice(-8, None)):
        assert_rounded_from(out[part], rmsnorm_reference(x[part], weight))
    out.fill_(float("nan"))
    shipped["tile_copy"](x, out)
    assert torch.equal(out, x)
    far_apart = x.as_strided((2, hidden), (1 << 31, 1))
    shipped["rmsnorm"](far_apart, weight, out[:2])
    assert_rounded_from(out[:2], rmsnorm_reference(far_apart, weight))


def views_of_one_shape(rows, hidden):
    """Each is (name, view, whether its rows are whole aligned vectors)."""
    wide = random(2 * rows, 2 * hidden + 64)
    yield "split", wide[:rows, hidden : 2 * hidden], True
    yield "stepped rows", wide[::2, :hidden], True
    yield "broadcast rows", wide[:1, :hidden].expand(rows, hidden), True
    yield "stepped columns", wide[:rows, : 2 * hidden : 2], False
    yield "transposed", random(hidden, rows).T, False
    yield "odd pitch", random(rows, hidden + 1)[:, :hidden], False
    yield "negated", random(rows, hidden)._neg_view(), False
    for offset in range(32):
        yield f"offset {offset}", wide[:rows, offset : offset + hidden], offset % 8 == 0


def test_awkward_views_are_right_or_refused(shipped):
    rmsnorm, tile_copy = shipped["rmsnorm"].select(form="narrow"), shipped["tile_copy"]
    weight = random(2048)
    for name, view, taken in views_of_one_shape(5, 2048):
        out, copy = poisoned(5, 2048), poisoned(5, 2048)
        assert rmsnorm.supports(view, weight, out) == tile_copy.supports(view, copy) == taken, name
        if taken:
            rmsnorm(view, weight, out)
            tile_copy(view, copy)
            assert_rounded_from(out, rmsnorm_reference(view, weight))
            assert torch.equal(copy, view), name
        else:
            with pytest.raises(runtime.CallError, match=r"\bx\b"):
                rmsnorm(view, weight, out)
            assert out.isnan().all()
        x = random(5, 2048)
        if taken and name != "broadcast rows":
            rmsnorm(x, weight, view)
            assert_rounded_from(view, rmsnorm_reference(x, weight))
        else:
            with pytest.raises(runtime.CallError, match=r"\bout\b"):
                rmsnorm(x, weight, view)


def test_the_stride_of_a_size_1_axis_is_ignored(shipped):
    x = random(4096).as_strided((1, 4096), (3, 1))
    out = poisoned(4096).as_strided((1, 4096), (0, 1))
    shipped["tile_copy"](x, out)
    assert torch.equal(out, x)


def test_an_empty_batch_does_nothing_eagerly_or_in_capture(shipped):
    x, weight, marker = random(0, 4096), random(4096), torch.zeros(1, device="cuda")

    def work():
        shipped["rmsnorm"](x, weight, x)
        shipped["tile_copy"](x, x)
        marker.add_(1)

    work()
    captured(work).replay()
    assert marker.item() == 2
    assert shipped["rmsnorm"].explain(x, weight, x).launches == []
