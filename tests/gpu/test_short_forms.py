"""Leading axes and allocated outputs, on the default build."""

import gc
import math

import pytest

torch = pytest.importorskip("torch")

import runtime  # noqa: E402
from tests.gpu import gemms  # noqa: E402
from tests.gpu.support import (  # noqa: E402
    assert_rounded_from,
    captured,
    integers,
    random,
    rmsnorm_reference,
)

AGAIN = range(5)  # The first call is Python's, and the last ones repeat a remembered launch.


@pytest.fixture(scope="module")
def bundle(prebuilt):
    return runtime.load(prebuilt("default"))


@pytest.mark.parametrize("lead", [(), (6,), (2, 3), (2, 1, 3), (2, 3, 2, 12)])
def test_every_kernel_gives_its_flat_calls_bits(bundle, lead):
    rows, weight, b = math.prod(lead), random(1024), random(2, 72, 1024)
    for _ in AGAIN:
        x, labels = random(*lead, 1024), torch.randint(1024, lead, device="cuda")
        for name, rest, named in (
            ("rmsnorm", [weight], {}),
            ("layernorm", [weight], {"bias": weight}),
            ("softmax", [], {}),
            ("cross_entropy", [labels], {}),
            ("gemm", [b[0]], {}),
            ("grouped_gemm", [b], {"offsets": integers(rows // 2, rows)}),
        ):
            made = bundle[name](x, *rest, **named)
            assert made.shape[: len(lead)] == lead and made.is_contiguous()
            flat = made.new_zeros(rows, *made.shape[len(lead) :])
            flat_rest = [t.view(rows) if t is labels else t for t in rest]
            assert bundle[name](x.view(rows, -1), *flat_rest, flat, **named) is None
            assert torch.equal(made.view_as(flat), flat), name
        if rows <= 64:
            product = bundle["gemm_split_k"](x, b[0], workspace=gemms.workspace_for(72))
            torch.testing.assert_close(product, bundle["gemm"](x, b[0]), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("lead", [(1,), (37,), (2, 5)])
@pytest.mark.parametrize("size", [64, 128])
def test_q_and_k_are_normalised_inside_a_fused_qkv(bundle, weight_dtype, lead, size):
    for _ in AGAIN:
        qkv, weights = random(*lead, 12, size), random(2, size, dtype=weight_dtype)
        before = qkv.clone()
        for heads, weight in zip((slice(0, 8), slice(8, 10)), weights, strict=True):
            part = qkv[..., heads, :]
            apart = bundle["rmsnorm"](part, weight)
            bundle["rmsnorm"](part, weight, part)
            assert_rounded_from(part, rmsnorm_reference(before[..., heads, :], weight))
            assert torch.equal(apart, part)
        assert torch.equal(qkv[..., 10:, :], before[..., 10:, :])


@pytest.mark.parametrize("width", [4096, 16384, 1001])
def test_a_residual_and_an_f32_weight(bundle, width):
    for _ in AGAIN:
        x, residual = random(2, 2, 3, width)
        weight = random(width, dtype=torch.float32)
        y, total = bundle["rmsnorm"](x, weight, residual=residual)
        assert torch.equal(total, x + residual)
        assert_rounded_from(y, rmsnorm_reference(total, weight))


def test_a_result_is_an_ordinary_tensor(bundle):
    x, weight = random(2, 3, 4096), random(4096)
    for _ in AGAIN:
        with torch.inference_mode():
            assert bundle["rmsnorm"](x, weight).is_inference()
        y = bundle["rmsnorm"](x, weight)
        assert (type(y), y._version, y._base, y.is_inference()) == (torch.Tensor, 0, None, False)
        assert y.untyped_storage().nbytes() == x.nbytes and y.device == x.device
        y.resize_(4, 3, 4096).requires_grad_().sum().backward()
        assert y.grad.eq(1).all()
    assert bundle["rmsnorm"](x[:, :0], weight).shape == (2, 0, 4096)


@pytest.mark.parametrize("crosses", [False, True])
def test_in_a_graph_it_comes_from_the_graphs_memory(bundle, crosses):
    x, weight, side, results = random(2, 3, 4096), random(4096), torch.cuda.Stream(), []

    def work():
        for _ in AGAIN:
            results.append(bundle["rmsnorm"](x * 2, weight, stream=side if crosses else None))
            if crosses:
                torch.cuda.current_stream().wait_stream(side)

    graph = captured(work)
    x.copy_(random(2, 3, 4096))
    graph.replay()
    for y in results:
        assert_rounded_from(y, rmsnorm_reference(x * 2, weight))
        assert segment_of(y)["segment_pool_id"] == graph.pool()


def segment_of(tensor):
    segments = torch.cuda.memory_snapshot()
    return next(s for s in segments if 0 <= tensor.data_ptr() - s["address"] < s["total_size"])


def test_it_belongs_to_the_launchs_stream(bundle):
    x, weight, side = random(2, 3, 4096), random(4096), torch.cuda.Stream()
    for stream in (None, side, side.cuda_stream) * 3:
        y = bundle["rmsnorm"](x, weight, stream=stream)
        torch.cuda.synchronize()
        assert segment_of(y)["stream"] == (side.cuda_stream if stream else 0)
        assert_rounded_from(y, rmsnorm_reference(x, weight))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cupy_allocates_for_its_arrays(bundle, dtype):
    cupy = pytest.importorskip("cupy")
    pytest.importorskip("ml_dtypes")
    x, weight = random(2, 3, 4096, dtype=dtype), random(4096, dtype=dtype)
    kind, side = cupy.dtype(str(dtype).removeprefix("torch.")), cupy.cuda.Stream(non_blocking=True)
    arrays = [cupy.from_dlpack(t.view(torch.int16)).view(kind) for t in (x, weight)]
    for stream in (None, side) * 4:
        y = bundle["rmsnorm"](*arrays, stream=stream)
        torch.cuda.synchronize()
        assert (type(y), y.dtype, y.flags.c_contiguous) == (cupy.ndarray, kind, True)
        result = torch.from_dlpack(y.view("int16")).view(dtype)
        assert_rounded_from(result, rmsnorm_reference(x, weight))


def test_a_million_allocating_calls_leak_nothing(bundle):
    psutil = pytest.importorskip("psutil")
    rmsnorm, x, weight = bundle["rmsnorm"], random(2, 3, 256), random(256)

    def after(calls):
        for _ in range(calls // 2):
            rmsnorm(x, weight), rmsnorm(x, weight, residual=x)
        torch.cuda.synchronize()
        gc.collect()
        return torch.cuda.memory_allocated(), psutil.Process().memory_info().rss

    (device, host), (later_device, later_host) = after(50_000), after(1_000_000)
    assert later_device == device and later_host - host < 1 << 20


def test_torchs_profiler_tells_variants_apart(bundle):
    calls = [(random(3, width), random(width)) for width in (2048, 4096, 1000)]
    with bundle.record() as recorder, torch.profiler.profile() as profile:
        for call in calls:
            bundle["rmsnorm"](*call)
        torch.cuda.synchronize()
    explained = [bundle["rmsnorm"].explain(*call) for call in calls]
    names = [event.name for event in profile.events() if event.name.startswith("rmsnorm_")]
    assert names == [why.launches[0].function for why in explained] and len(set(names)) == 3
    assert [call["variant"] for call in recorder.calls] == [str(why.variant) for why in explained]
