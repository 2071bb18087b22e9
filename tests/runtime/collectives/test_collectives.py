"""runtime.collectives on a simulated driver: what it launches, and what it refuses."""

import re
import shutil
import textwrap

import pytest
import yaml

from runtime import collectives
from tests.support.commands import ROOT, run_builder, run_script, write_files
from tests.support.simulated_gpu import compile_simulator

PRELUDE = """
import ctypes, math, os, sys
import pytest
from tests.support import simulated_gpu
gpu = simulated_gpu.install(sys.argv[1])
import runtime
from runtime import collectives
from runtime.collectives import *
from tests.support.arrays import raw

bundle = runtime.load(sys.argv[2])
group = SimulatedGroup(4)
stream = group._make("Stream", 0)
refused = lambda words, kind=runtime.CallError: pytest.raises(kind, match=words)

def launched():
    grids = [launch.grid for launch in gpu.executed]
    gpu.executed.clear()
    return grids

def addresses(size=1 << 26, ranks=8):
    return [int(group._call("cuMemAlloc", size)) for _ in range(ranks)]
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, sampled_bundle):
    simulator = compile_simulator(tmp_path_factory.mktemp("simulator"))
    return lambda script, bundle=sampled_bundle: run_script(
        PRELUDE + textwrap.dedent(script), simulator, bundle
    )


def test_the_number_of_tokens_picks_one_shot_or_two(run):
    run("""
        op = group.create(AllReduce, bundle, hidden=7168, capacity=128).ranks[1]
        for m, blocks in [(64, [7, 7]), (65, [7, 2, 7]), (0, [])]:
            op(raw("bf16", m, 7168), raw("bf16", m, 7168), stream=stream)
            assert launched() == [(count, m, 1) for count in blocks]
        assert "torch" not in sys.modules
    """)


@pytest.mark.parametrize("max_cluster", [16, 8, 4, 2, 1])
def test_every_operation_lays_out_what_its_kernels_expect(run, monkeypatch, max_cluster):
    monkeypatch.setenv("CUBINET_MAX_CLUSTER", str(max_cluster))
    run(
        f"most = {max_cluster}"
        + textwrap.dedent("""
        def rows(*shape, dtype="bf16"):
            return raw(dtype, 3, *shape)

        x, weight, four = rows(5120), raw("bf16", 5120), rows(4, dtype="f32")
        routed = Routed(raw("bf16", 9, 5120), rows(6, dtype="i32"), rows(6, dtype="f32"), x)
        mix = rows(4, 5120), rows(4, 5120), four, rows(4, 4, dtype="f32"), four
        tail = rows(3584), rows(7168), raw("bf16", 3584), raw("bf16", 1792, 3584), rows(7168)
        sums = [[rows(5120) for _ in range(4)]] * 2
        wide, heads = {"hidden": 5120}, {"heads": 2, "head_dim": 512}
        for kind, options, arguments, kernels in [
            (AllGather, wide, (rows(1280), x), 2),
            (AllReduce, wide, (routed, x), 2),
            (AllReduceNorm, wide | {"one_shot_tokens": 0}, (routed, weight, x, *sums), 3),
            (AllReduceNorm, wide, (x, weight, x, *sums), 2),
            (AllReduceMix, wide, (x, weight, x, *mix), 2),
            (LatentTail, {}, tail, 4 if most >= 7 else 6),
            (QueryGather, heads, (rows(2, 512), rows(8, 512)), 2),
            (KVGather, {"width": 576}, (rows(576), raw("bf16", 12, 576)), 2),
            (AttentionMerge, heads, (rows(8, 512), rows(8, dtype="f32"), rows(2, 512)), 2),
        ]:
            group.create(kind, bundle, capacity=5, **options)(*arguments, stream=stream)
            assert all(math.prod(x.cluster or ()) <= most for x in gpu.executed), kind
            assert len(launched()) == 4 * kernels, kind
    """)
    )


def test_outputs_that_would_clash_are_refused_before_anything_is_sent(run):
    run("""
        op = group.create(AllReduceNorm, bundle, hidden=1024, capacity=8, one_shot_tokens=4)
        weight = raw("bf16", 1024)
        for m, kernels in [(4, 2), (8, 3)]:
            x, residual = ([raw("bf16", m, 1024) for _ in range(4)] for _ in range(2))
            for out, total in [(x, residual), (residual, x)]:
                op(x, weight, out, residual, total, stream=stream)
                assert len(launched()) == 4 * kernels
            with refused("out is written.*no memory with residual_out"):
                op(x, weight, x, residual, x, stream=stream)
            assert launched() == []
    """)


def test_concurrent_ranks_are_held_to_the_room_for_the_form_that_runs(run):
    run("""
        together = SimulatedGroup(4, concurrent=True)
        for most, blocks_of_a_token in [(16, 16), (8, 1)]:
            os.environ["CUBINET_MAX_CLUSTER"] = str(most)
            options = {"hidden": 16384, "capacity": 100, "one_shot_tokens": 100}
            with refused(f"have {400 * blocks_of_a_token} blocks of all_reduce_norm polling"):
                together.create(AllReduceNorm, bundle, **options)
    """)


def test_a_gpu_without_the_kernels_is_told_what_would_help(run):
    run("""
        from tests.support.recording_driver import Gpu
        gpu.driver.reset(Gpu(10, 0, name="B200"))
        with refused("for B200.*with --full", runtime.BundleError):
            SimulatedGroup(4).create(AllReduce, bundle, hidden=64, capacity=1)
        with refused("needs Hopper's WGMMA", runtime.DeviceError):
            SimulatedGroup(4).create(LatentTail, bundle)
    """)


def test_a_bad_call_launches_nothing_whichever_kernel_would_refuse_it(run):
    run("""
        ops = group.create(AllReduceNorm, bundle, hidden=5120, capacity=8)
        x, weight = raw("bf16", 8, 5120), raw("bf16", 5120)
        good = {"x": x, "weight": weight, "out": x, "stream": stream}
        good["residual"], good["residual_out"] = raw("bf16", 8, 5120), raw("bf16", 8, 5120)
        for changes, words in [
            ({"x": raw("bf16", 9, 5120)}, "at most the capacity of 8 tokens, got 9"),
            ({"x": raw("bf16", 7, 5120)}, "out: expected 7 rows"),
            ({"x": raw("bf16", 8, 4096)}, r"x: expected .5120. for each token.*got .4096."),
            ({"x": None}, "x: expected a tensor"),
            ({"x": raw("f16", 8, 5120)}, "expected bf16, got f16"),
            ({"weight": raw("f32", 5120)}, "expected bf16, got f32"),
            ({"residual": None}, "residual"),
            ({"residual_out": raw("bf16", 8, 5120, strides=(1, 8))}, "strides"),
            ({"eps": -1.0}, "eps"),
            ({"stream": None}, "Pass stream="),
            ({"stream": "main"}, "stream"),
        ]:
            for call in (ops, ops.ranks[0]):
                with refused(words):
                    call(**good | changes)
        for last, words in [([], "each of the 4 ranks"), ([raw("f16", 8, 5120)], "f16")]:
            with refused(words):
                ops(**good | {"x": [x] * 3 + last})
        short = [x] * 3 + [raw("bf16", 2, 5120)]
        sums = [raw("bf16", m, 5120) for m in (8, 8, 8, 2)]
        with refused("same number of tokens"):
            ops(**good | {"x": short, "out": short, "residual": sums, "residual_out": sums})
        assert launched() == []
        group.close()
        with refused("closed"):
            ops(**good)
    """)


def test_bad_options_are_refused(run):
    run("""
        for kind, options, words in [
            (AllReduceNorm, {"hidden": 5000}, "hidden: expected a multiple of 1024"),
            (AllGather, {"hidden": 48}, "a multiple of 32"),
            (AllReduce, {"hidden": 64, "capacity": 0}, "capacity"),
            (AllReduce, {"hidden": 64, "timeout": float("inf")}, "timeout"),
            (AllReduce, {"hidden": 64, "transport": "nvls"}, "transport"),
            (AllReduce, {"hidden": 64, "transport": "multicast"}, "no multicast address"),
            (LatentTail, {"capacity": 129}, "from 1 to 128"),
            (KVGather, {"width": 8, "dtype": "f32"}, "dtype"),
            (QueryGather, {"heads": 1, "head_dim": 12}, "head_dim"),
        ]:
            with refused(words):
                group.create(kind, bundle, **{"capacity": 4} | options)
        with refused("among 2, 4, 8, 16"):
            SimulatedGroup(3)
        with refused("group.create"):
            AllReduce(bundle, group, hidden=64, capacity=1)
        with refused("with --full", runtime.BundleError):
            SimulatedGroup(16).create(AllReduce, bundle, hidden=128, capacity=1)
    """)


def test_the_alarm_names_the_ranks_until_a_reset(run):
    run("""
        op, x = group.create(AllReduce, bundle, hidden=64, capacity=1).ranks[0], raw("bf16", 1, 64)
        gpu.view(op._workspace.alarm, 4, ctypes.c_int)[:] = [0, 1, 0, 1]
        for attempt in (op.check, op.check, lambda: op(x, x, stream=stream)):
            with refused("rank 0 gave up waiting for rank 1, 3.*reset", MissingRankError) as caught:
                attempt()
            assert caught.value.ranks == (1, 3) and launched() == []
        op.reset()
        op(x, x, stream=stream)
        assert len(launched()) == 2
    """)


def test_ranks_must_agree_on_more_than_the_layout(run):
    run("""
        def fingerprint(kind, **options):
            first = group.create(kind, bundle, capacity=4, **options).ranks[0]
            return first._workspace._fingerprint

        splits = [{"heads": heads, "head_dim": 1024 // heads} for heads in (2, 2, 4)]
        same, again, other = (fingerprint(QueryGather, **split) for split in splits)
        assert same == again != other
        assert len({fingerprint(AllReduce, hidden=64, one_shot_tokens=n) for n in (0, 1)}) == 2
    """)


def test_a_call_that_is_interrupted_between_its_kernels_needs_a_reset(run):
    run("""
        op, x = group.create(AllGather, bundle, hidden=64, capacity=1).ranks[0], raw("bf16", 1, 16)

        class Interrupted:
            supports = op._copy.supports

            def __call__(self, **arguments):
                raise KeyboardInterrupt

        op._copy = Interrupted()
        with pytest.raises(KeyboardInterrupt):
            op(x, raw("bf16", 1, 64), stream=stream)
        with refused("interrupted.*reset", runtime.Error):
            op.check()
        op.reset()
        op.check()
    """)


def test_plain_addresses_choose_the_transport_and_are_checked(run):
    run("""
        def make(bases, size=1 << 26, multicast=0, **options):
            def barrier():  # The other ranks have made the same operation.
                for base in bases[1:]:
                    ctypes.memmove(base, bases[0], 256)

            own = AddressGroup(0, bases, size, barrier, multicast=multicast)
            return AllReduce(bundle, own, hidden=1024, capacity=32, **options)

        bases = addresses()
        assert make(bases).transport == "peers"
        assert make(bases, multicast=1 << 40, transport="peers").transport == "peers"
        assert make(bases[:2], multicast=1 << 40).transport == "peers"  # not in the default build
        op = make(bases, multicast=1 << 40)
        table, box = op._workspace.tables["sums"], op._workspace.tensors["sums"]
        expected = [base + box.address - bases[0] for base in (*bases, 1 << 40)]
        assert op.transport == "multicast"
        assert gpu.view(table.address, 9, ctypes.c_int64)[:] == expected
        with refused(r"Give the group at least \\d+"):
            make(bases, size=4096)
        with refused("overlap"):
            make([bases[0], bases[0] + 256])
        with refused("multiple of 256"):
            make([bases[0], bases[1] + 16])
    """)


def test_ranks_notice_an_earlier_block_and_another_layout(run):
    run("""
        import threading
        from concurrent.futures import ThreadPoolExecutor

        def outcomes(views, hiddens=(64,) * 4):
            barrier = threading.Barrier(4, timeout=60)

            def make(rank):
                own = AddressGroup(rank, views[rank], 1 << 16, barrier.wait, device=0)
                try:
                    return AllReduce(bundle, own, hidden=hiddens[rank], capacity=1).transport
                except runtime.CallError as error:
                    return str(error)

            with ThreadPoolExecutor(4) as pool:
                return list(pool.map(make, range(4)))

        old, new = addresses(1 << 16, 4), addresses(1 << 16, 4)
        for bases in (old, new, old):
            assert outcomes([bases] * 4) == ["peers"] * 4
        one_old, swapped = [*new[:3], old[3]], [new[0], new[2], new[1], new[3]]
        for views in ([old, new, new, new], [one_old, new, new, new], [swapped, new, new, new]):
            assert all("do not see the same workspaces" in found for found in outcomes(views))
        found = outcomes([new] * 4, (64, 128, 64, 64))
        assert "rank 1 made this operation differently" in found[0]
        assert "rank 0, 2, 3 made this operation differently" in found[1]
    """)


def test_a_bundle_of_another_protocol_or_without_the_kernels_is_refused(run, tmp_path):
    specs = shutil.copytree(ROOT / "specs/collectives", tmp_path / "specs")
    text = (specs / "lamport.yaml").read_text().replace("world <= 8,", "world == 2,")
    (specs / "lamport.yaml").write_text(text.replace("protocol: [1]", "protocol: [2]"))
    run_builder("build", specs, "--only", "lamport_publish", "--out", tmp_path / "other")
    script = """
        with refused("for protocol 1.*one of 2", runtime.BundleError):
            group.create(AllGather, bundle, hidden=64, capacity=1)
        with refused("no kernel kv_send", runtime.BundleError):
            group.create(KVGather, bundle, width=64, capacity=1)
    """
    run(script, tmp_path / "other")


def test_every_public_name_is_documented():
    text = (ROOT / "docs/guides/collectives.md").read_text()
    assert [name for name in collectives.__all__ if not re.search(rf"`{name}\b", text)] == []


def test_receivers_with_no_transport_axis_still_serve_peers(run, tmp_path):
    """Format 1's have no such axis, and so no fence for multicast."""
    specs = shutil.copytree(ROOT / "specs/collectives", tmp_path / "specs")
    publish, copy = list(yaml.safe_load_all((specs / "lamport.yaml").read_text()))[:2]
    publish["default_build"] = ["sm == 90", "world == 4", "to == 'columns'"]
    copy |= {"matrix": {"protocol": [1], "sources": [1], "sentinel": ["half", "word"]}}
    copy |= {"let": {"transport": "'peers'"}, "default_build": "sm == 90"}
    (specs / "lamport.yaml").write_text(yaml.safe_dump_all([publish, copy], sort_keys=False))
    run_builder("build", specs / "lamport.yaml", "--out", tmp_path / "old")
    script = """
        def gather(**options):
            *own, multicast = addresses(ranks=5)
            group = AddressGroup(0, own, 1 << 26, lambda: None, multicast=multicast)
            group._ranks_start_together = False
            return AllGather(bundle, group, hidden=64, capacity=1, **options)

        (op := gather())(raw("bf16", 1, 16), raw("bf16", 1, 64), stream=stream)
        assert op.transport == "peers" and len(launched()) == 2
        with refused("transport.*Build it from the specs", runtime.BundleError):
            gather(transport="multicast")
    """
    run(script, tmp_path / "old")


SIGNALLED = """
from cutlass import cute

@cute.kernel
def kernel(signals):
    signals[0, 0] = 0

@cute.jit
def host(signals, stream, x=None, out=None, payload=None, table=None, link=None):
    kernel(signals).launch(grid=1, block=32, stream=stream)
"""


def test_an_exchange_of_protocol_1_gets_the_workspace_that_it_expects(run, tmp_path):
    """It has signals in place of notes, and its table locates those."""
    specs = yaml.safe_load_all((ROOT / "specs/collectives/exchange.yaml").read_text())
    older = [spec for spec in specs if spec["name"].startswith("kv_")]
    for spec in older:
        spec |= {"entry": "kernel.py:host", "targets": "sm_90a"}
        spec["matrix"] |= {"protocol": [1], "world": [4], "transport": ["peers"]}
        spec.pop("init", None)
        del spec["dims"]["parcels"], spec["when"][-1]
        fields = spec["args"].pop("buffers")["fields"]
        del fields["notes"]
        spec["args"] |= fields | {"signals": {"inout": "i32", "shape": [2, "world"]}}
        spec["args"].pop("transport", None)
    write_files(tmp_path, {"kernel.py": SIGNALLED, "spec.yaml": yaml.safe_dump_all(older)})
    run_builder("build", tmp_path / "spec.yaml", "--out", tmp_path / "old")
    script = """
        gather = group.create(KVGather, bundle, width=64, capacity=2)
        gather(raw("bf16", 2, 64), raw("bf16", 8, 64), stream=stream)
        assert len(launched()) == 8
        signals, table = map(gather.ranks[0]._buffers.get, ["signals", "table"])
        assert gpu.view(table.address, 1, ctypes.c_int64)[0] == signals.address
        assert not any(gpu.view(signals.address, 8, ctypes.c_int))
    """
    run(script, tmp_path / "old")


def test_a_call_on_another_stream_follows_the_one_before(run):
    run("""
        first, second = (type("Stream", (), {"ptr": int(group._make("Stream", 0))})() for _ in "12")
        op = group.create(AllReduce, bundle, hidden=1024, capacity=1)
        for given in (first, first, second, second, first, stream, second):
            op(raw("bf16", 1, 1024), raw("bf16", 1, 1024), stream=given)
        assert gpu.waiters == [second.ptr, first.ptr, int(stream), second.ptr]
    """)


def test_simulated_ranks_may_not_update_one_tensor_in_place(run):
    run("""
        op = group.create(AllReduceNorm, bundle, hidden=1024, capacity=1)
        x, out, residual = ([raw("bf16", 1, 1024) for _ in range(4)] for _ in range(3))
        op(x, raw("bf16", 1024), out, residual[0], x, stream=stream)
        op(x, raw("bf16", 1024), out, residual, residual, stream=stream)
        launched()
        with refused("residual_out: expected a tensor for each rank"):
            op(x, raw("bf16", 1024), out, residual[0], residual[0], stream=stream)
        assert launched() == []
    """)
