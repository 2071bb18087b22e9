"""The examples build from the unmodified libraries, and launch what the libraries would."""

import importlib.util
import struct

import pytest

import runtime
from tests.support.arrays import on_gpu, raw
from tests.support.commands import ROOT
from tests.support.docs import code_blocks

H100 = runtime.Device("sm_90", sm_count=132, active_clusters={1: 132, 2: 64})


def build_example(build_once, name):
    for package in (name, "quack", "triton"):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is missing; the `examples` extra installs it")
    return build_once(name, ROOT / "examples" / name)


@pytest.fixture(scope="module")
def quack_folder(build_once):
    return build_example(build_once, "quack")


@pytest.fixture(scope="module")
def flash_attn_folder(build_once):
    return build_example(build_once, "flash_attn")


def rmsnorm(rows, hidden):
    return raw("bf16", rows, hidden), raw("f32", hidden), raw("bf16", rows, hidden)


def rmsnorm_backward(rows, hidden, parts):
    x, weight, dx = rmsnorm(rows, hidden)
    return x, weight, raw("bf16", rows, hidden), raw("f32", rows), dx, raw("f32", parts, hidden)


def softmax(rows, n):
    return raw("bf16", rows, n), raw("bf16", rows, n)


def cross_entropy(rows):
    return raw("bf16", rows, 32000), raw("i64", rows), raw("f32", rows), raw("f32", rows)


def gemm(batch, m, n, k, dtype="bf16"):
    return raw(dtype, batch, m, k), raw(dtype, batch, n, k), raw(dtype, batch, m, n)


def attention(batch, queries, keys, heads, kv_heads, head_dim=128):
    q, out = (raw("bf16", batch, queries, heads, head_dim) for _ in range(2))
    k, v = (raw("bf16", batch, keys, kv_heads, head_dim) for _ in range(2))
    return q, k, v, out, raw("f32", batch, heads, queries)


def varlen(sequences, queries, heads, kv_heads, slots):
    q, out = (raw("bf16", queries, heads, 128) for _ in range(2))
    k, v = (raw("bf16", 999, kv_heads, 128) for _ in range(2))
    starts = (raw("i32", sequences + 1) for _ in range(2))
    return q, k, v, *starts, out, raw("f32", heads, queries), raw("i64", slots, 16)


GROUPED = {"causal": True, "group": 4}
# The kernel, its axes and arguments; then the grid, the threads and the cluster to expect.
QUACK_CALLS = [
    ("rmsnorm", {}, rmsnorm(37, 760), (10, 1, 1), 128, None),
    ("rmsnorm", {}, (*rmsnorm(37, 4096), raw("f32", 37)), (19, 1, 1), 128, None),
    ("rmsnorm_backward", {}, rmsnorm_backward(1031, 4096, 264), (264, 1, 1), 128, None),
    ("softmax", {}, softmax(203, 1000), (51, 1, 1), 128, None),
    ("softmax", {}, softmax(19, 32768), (19, 2, 1), 256, (1, 2, 1)),
    ("cross_entropy", {}, cross_entropy(45), (45, 2, 1), 256, (1, 2, 1)),
    ("gemm", {}, gemm(3, 333, 520, 200), (2, 1, 18), 384, (2, 1, 1)),
    ("gemm", {}, gemm(1, 8192, 8192, 64, "f16"), (2, 1, 64), 384, (2, 1, 1)),
    ("gemm", {"cluster_m": 1}, gemm(1, 8192, 8192, 64), (1, 1, 132), 384, (1, 1, 1)),
]
FLASH_ATTN_CALLS = [
    ("attention", {}, attention(5, 301, 517, 7, 7, 64), (2, 7, 5), 512, None),
    ("attention", {}, attention(5, 301, 517, 7, 7), (3, 7, 5), 384, None),
    ("attention", {"causal": True}, attention(5, 301, 517, 7, 7), (105, 1, 1), 384, None),
    ("attention", GROUPED, attention(5, 301, 517, 12, 3), (150, 1, 1), 384, None),
    ("attention_varlen", {}, varlen(5, 452, 2, 2, 16), (16, 1, 1), 384, None),
    ("attention_varlen", GROUPED, varlen(5, 452, 8, 2, 38), (38, 1, 1), 384, None),
]


def check_call(folder, driver, name, axes, arguments, grid, threads, cluster):
    kernel = runtime.load(folder)[name].select(**axes)
    (launch,) = kernel.explain(*arguments, device=H100).launches
    assert (launch.grid, launch.block, launch.cluster) == (grid, (threads, 1, 1), cluster)
    assert launch.pdl == (name == "gemm")
    for tensor in arguments:
        # Its output's descriptor starts far below the tensor, so that a store can stop early.
        if not (name == "attention_varlen" and tensor is arguments[5]):
            assert struct.pack("<Q", tensor.address) in b"".join(launch.params)

    driver.use_device(0)
    (expected,) = kernel.explain(*arguments).launches
    recorded = []
    for evaluator in ("native", "python"):
        runtime.load(folder, evaluator=evaluator)[name].select(**axes)(*arguments, stream=64)
        recorded += [launch._replace(module=0) for launch in driver.launches()]
    native, python = recorded
    assert native == python
    assert (native.grid, native.params, native.stream) == (expected.grid, expected.params, 64)


@pytest.mark.parametrize("call", QUACK_CALLS, ids=lambda call: call[0])
def test_quack_launches(quack_folder, driver, call):
    check_call(quack_folder, driver, *call)


@pytest.mark.parametrize("call", FLASH_ATTN_CALLS, ids=lambda call: call[0])
def test_flash_attn_launches(flash_attn_folder, driver, call):
    check_call(flash_attn_folder, driver, *call)


def test_a_workspace_that_would_make_the_kernel_trap_is_refused(flash_attn_folder):
    kernel = runtime.load(flash_attn_folder)["attention_varlen"].select(**GROUPED)
    with pytest.raises(runtime.Error, match="slots = 37"):
        kernel.explain(*varlen(5, 452, 8, 2, 37), device=H100)


def test_heads_that_do_not_fit_the_group_are_refused(flash_attn_folder):
    kernel = runtime.load(flash_attn_folder)["attention"]
    with pytest.raises(runtime.Error, match=r"shape\[2\]"):
        kernel.explain(*attention(1, 8, 8, 12, 3), device=H100)


def test_rows_that_tma_cannot_address_are_refused(quack_folder):
    with pytest.raises(runtime.Error, match="multiple of 8"):
        runtime.load(quack_folder)["gemm"].explain(*gemm(1, 64, 64, 100), device=H100)


def test_the_calls_in_the_docs(quack_folder, flash_attn_folder, driver, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    (tmp_path / "artifacts").mkdir()
    for folder in (quack_folder, flash_attn_folder):
        (tmp_path / "artifacts" / folder.name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    driver.use_device(0)
    names = {}
    exec(*code_blocks("docs/guides/libraries.md", "python"), names)

    def empty(*shape, dtype=torch.bfloat16):
        return on_gpu(torch.empty(shape, dtype=dtype))

    x = empty(10, 4096)
    names["rmsnorm_and_gradients"](x, empty(4096, dtype=torch.float32), x)
    names["linear"](x, empty(200, 4096))
    names["causal_attention"](empty(3, 32, 8, 128), empty(3, 40, 2, 128), empty(3, 40, 2, 128))
    grids = [launch.grid for launch in driver.launches()]
    assert grids == [(5, 1, 1), (264, 1, 1), (2, 1, 2), (6, 1, 1)]


def test_the_spec_in_the_docs(quack_folder, build_once, tmp_path):
    (tmp_path / "topk.yaml").write_text(*code_blocks("docs/guides/libraries.md", "yaml"))
    topk = runtime.load(build_once("topk", tmp_path))["topk"]
    why = topk.explain(raw("bf16", 9, 256), raw("bf16", 9, 8), raw("i32", 9, 8), device=H100)
    assert (why.variant.params, len(why.launches)) == ({"k": 8}, 1)
