"""`diff --fail-on-break`, on each kind of change to a spec."""

import itertools
import json
import random

import pytest
import yaml

import runtime
from builder._pack.breaks import finding
from runtime._commands import main as runtime_main
from runtime._formats.store import open_store
from tests.support.crafted import Crafter
from tests.support.projects import run_here
from tests.support.uncompiled import uncompiled_bundle

BASE = """
targets: [sm_80, sm_90a]
matrix: {dtype: [f32, bf16], mode: [1, 2]}
defaults: {mode: 1}
tune: {form: [0, 1]}
dims: {m: {}, n: {multiple_of: 8}}
args:
  x: {input: dtype, shape: [m, n], strides: [_, 1], large: true}
  bias: {input: dtype, shape: [n]}
  out: {output: dtype, shape: [m, n], in_place: [x]}
  log: {output: i32, shape: [64], overlaps: any}
  table: {pointer: i32}
  k: {scalar: i32, min: 0, default: 4}
  eps: {scalar: f32, default: 1.0}
"""


def changed(changes):
    """The base spec with a value at each dotted path. None deletes, and `order` sorts `args`."""
    spec = yaml.safe_load(BASE)
    for path, value in yaml.safe_load(f"{{{changes}}}").items():
        *parents, key = path.split(".")
        holder = spec
        for parent in parents:
            holder = holder[parent]
        holder.pop(key) if value is None else holder.update({key: value})
    first = {name: spec["args"][name] for name in spec.pop("order", ())}
    return spec | {"args": first | spec["args"]}


@pytest.fixture(scope="module")
def make(probe_bundle, tmp_path_factory):
    """Equal specs share a bundle, so do not change it."""
    crafter, bundles = Crafter(probe_bundle), {}

    def bundle_of(spec):
        if (key := json.dumps(spec)) not in bundles:
            bundles[key] = uncompiled_bundle(crafter, tmp_path_factory.mktemp("k") / "k", spec)
        return bundles[key]

    return bundle_of


def gate(old, new, *options):
    outcome = run_here("diff", old, new, "--json", "--fail-on-break", *options)
    return outcome.status, json.loads(outcome[1])


def covered(bundle, found, tmp_path):
    """Repeats a witness as a user would."""
    (tmp_path / "witness").write_text(json.dumps(found["call"]))
    flags = {"target": "--device", "name": "--gpu-name", "sm_count": "--sm-count"}
    options = [word for key, value in found["device"].items() for word in (flags[key], value)]
    outcome = run_here("covers", bundle, tmp_path / "witness", *options, main=runtime_main)
    assert "calls are covered" in outcome.stdout
    return outcome.status == 0


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("", "name: other", "no kernel 'k'"),
        ("", "targets: [sm_86, sm_90a]", "no cubin runs on sm_80"),
        ("targets: sm_100f", "targets: sm_100a", "no cubin runs on sm_103"),
        ("", "matrix.dtype: [f32]", "expected f32, got bf16"),
        ("", "matrix.mode: [1, 3]", "expected mode to be one of"),
        ("", "matrix.mode: null, defaults: null", "no axis 'mode'"),
        ("", "defaults: null", "do not determine the axis 'mode'"),
        ("", "matrix.causal: [false, true]", "do not determine the axis 'causal'"),
        ("", "args.eps: null", "no argument 'eps'"),
        ("", "args.more: {scalar: f32}", "more is missing"),
        ("", "args.k.default: null", "k is missing"),
        ("", "args.bias.input: f16", "expected f16"),
        ("", "args.table.pointer: i64", "expected i64"),
        ("", "args.bias.shape: [1, n]", "expected rank 2"),
        ("", "args.bias.shape: [m]", "expected m = "),
        ("", "args.bias.shape: [8]", "expected 8, got 16"),
        ("dims.m.leading: true", "", "expected rank 2"),
        (
            "args.log: null",
            "args.log: null, args.out: {inout: dtype, shape: [m, n], in_place: [x]}",
            "the inout out is missing",
        ),
        ("", "dims.m.min: 2", "at least 2"),
        ("", "dims.m.max: 65535", "at most 65535"),
        ("", "dims.n.multiple_of: 16", "a multiple of 16"),
        ("", "dims.m.multiple_of: 101", "a multiple of 101"),
        ("", "args.x.strides: null, args.x.large: null", "x.strides[0]"),
        ("", "dims.ld: {multiple_of: 64}, args.x.strides: [ld, 1]", "a multiple of 64"),
        ("", "args.x.large: null", "a span of at most"),
        ("", "args.x.align: 32", "aligned to 32"),
        ("", "args.table.align: 8", "aligned to 8"),
        ("", "args.k.max: 1000", "at most 1000"),
        ("", "args.k.scalar: i16", "(i16)"),
        ("", "args.k.multiple_of: 2", "a multiple of 2"),
        ("", "args.k.max: n * 4", "at most n * 4"),
        ("", "args.eps.min: 0", "at least 0"),
        ("", "args.eps.scalar: f16", "range of f16"),
        ("", "args.eps: {scalar: i32, default: 1}", "expected an integer"),
        ("", "when: m != 77777", "m = 77777"),
        ("", "when: m * n <= 1000000", "m * n"),
        ("when: m <= n", "when: m < n", "m < n"),
        ("", "when: eps > 0", "eps > 0"),
        ("when: eps <= 0.5", "when: eps < 0.5", "eps < 0.5"),
        ("", "when: 'm <= 64 if form else m > 65'", "got 65"),
        ("", "when: m <= 100 * sm_count", "sm_count"),
        ("", "device: {sm_count: 132}", "sm_count = 132"),
    ],
)
def test_a_break_has_a_witness_that_a_user_can_repeat(make, tmp_path, old, new, words):
    old, new = make(changed(old)), make(changed(new))
    status, report = gate(old, new)
    assert (status, report["unproven"]) == (1, [])
    found = next(each for each in report["breaks"] if words in each["reason"])
    assert (covered(old, found, tmp_path), covered(new, found, tmp_path)) == (True, False)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "tune.form: [1]"),
        ("", "tune: null"),
        ("", "dims.m.leading: true"),
        ("targets: sm_90a", "targets: sm_90"),
        ("targets: sm_90", "targets: sm_90a"),
        ("targets: [sm_80, sm_86]", "targets: sm_80"),
        ("", "defaults.mode: 2"),
        ("", "matrix.causal: [false, true], defaults.causal: false"),
        ("", "args.more: {scalar: f32, default: 0}"),
        ("", "dims.n.multiple_of: 16 if form else 8"),
        ("", "dims.n.multiple_of: 4, args.x.align: 4, args.k.scalar: i64"),
        ("", "args.k.scalar: f64"),
        ("", "dims.rows: {}, args.bias.shape: [rows]"),
        ("", "args.out.strides: [_, 1], args.out.large: true"),
        ("args.x.large: null", ""),
        ("args.bias.shape: [64], args.x.shape: [m, 64], args.out.shape: [m, 64], dims.n: null", ""),
        ("", "when: 'm <= 64 if form else m > 64'"),
        ("", "when: 'm % 3 == 0 if form else m % 3 != 0'"),
        ("", "when: 'm <= n if form else m > n'"),
        ("", "when: '(m > sm_count) == (form == 1)'"),
        ("when: m < n", "when: m <= n"),
        ("when: m * n <= 1000", "when: m * n <= 2000"),
        ("when: m % 4 == 0", "dims.m.multiple_of: 2"),
        ("when: eps <= 0.5", "when: eps < 2"),
        ("when: eps > 0", "args.eps.min: 0, when: eps >= 0"),
        ("device: {sm_count: 132}", ""),
    ],
)
def test_a_change_that_loses_no_call_passes(make, old, new):
    status, report = gate(make(changed(old)), make(changed(new)))
    assert (status, report["breaks"], report["unproven"]) == (0, [], [])


@pytest.mark.parametrize(
    ("new", "key", "value", "words"),
    [
        ("order: [bias, x]", "by_position", True, "expected rank 1"),
        ("order: [out, bias, x]", "by_position", True, "binds this call differently"),
        ("args.out.in_place: null", "shared", ["out", "x", 0], "the very same view"),
        ("args.log.overlaps: null", "shared", ["log", "bias", 0], "share no memory"),
    ],
)
def test_breaks_that_a_file_of_calls_cannot_show(make, new, key, value, words):
    status, report = gate(make(changed("")), make(changed(new)))
    found = report["breaks"][0]
    shown = list(found[key].values()) if key == "shared" else found[key]
    assert (status, shown, words in found["reason"]) == (1, value, True)


def test_any_overlap_that_becomes_in_place(make):
    old = make(changed("args.out.in_place: null, args.out.overlaps: any"))
    shared = [each["shared"] for each in gate(old, make(changed("")))[1]["breaks"]]
    assert {"tensor": "out", "inside": "x", "offset": 16} in shared


def test_a_rejection_breaks_only_the_calls_that_no_rival_takes(make, tmp_path):
    old = make(changed("targets: sm_90a, when: form == 0 or m <= 64"))
    rivals = runtime.load(old)["k"].select(dtype="f32", mode=1).variants
    statuses = []
    for wrong, right in (rivals[::-1], rivals):
        times = {right.hash: 1.0, wrong.hash: "inf"}
        entry = {"kernel": "k", "gpu": "G", "variant": right.hash, "sizes": {"x.shape[0]": 8}}
        table, new = tmp_path / "table.json", tmp_path / wrong.hash
        table.write_text(json.dumps({"format": 1, "entries": [{**entry, "microseconds": times}]}))
        assert run_here("tuning", old, table, "--out", new).status == 0
        status, report = gate(old, new)
        statuses.append((status, gate(new, old)[0]))
    assert statuses == [(0, 0), (1, 0)]
    (found,) = report["breaks"]
    assert (found["device"]["name"], found["call"]["args"]["x"]["shape"][0]) == ("G", 65)
    assert (covered(old, found, tmp_path), covered(new, found, tmp_path)) == (True, False)


def test_doubt_fails_the_gate_unless_it_is_allowed(make):
    old, new = (
        make(changed(f"targets: sm_90a, tune: null{x}"))
        for x in ("", ", when: 'gcd(m, m + 1) == 1'")
    )
    status, report = gate(old, new)
    assert (status, report["breaks"], bool(report["unproven"])) == (1, [], True)
    assert gate(old, new, "--allow-unproven")[0] == 0
    assert "? unproven: k[" in run_here("diff", old, new)[1]
    assert run_here("diff", old, new, "--allow-unproven").status == 2


def test_the_plain_report_marks_a_break_without_failing(make):
    outcome = run_here("diff", make(changed("")), make(changed("targets: sm_90a")))
    assert outcome.status == 0
    assert "and 7 other variants\n    on: sm_80, sm_86, sm_87, sm_89\n    call: {" in outcome[1]
    assert "breaks: 1 found, 0 unproven" in outcome[1]


def test_the_work_for_a_narrowed_kernel_does_not_grow_with_its_rivals(make, monkeypatch):
    many = f"targets: sm_90a, matrix.dtype: [f32], tune.form: {list(range(100))}"
    old, new = (open_store(make(changed(many + more))) for more in ("", ", dims.m.max: 9"))
    looked_at, conditions = [], finding.AnyCall.conditions
    monkeypatch.setattr(
        finding.AnyCall, "conditions", lambda call, v: looked_at.append(v) or conditions(call, v)
    )
    breaks = finding.find_breaks(old, new)["breaks"]
    assert sum(len(found["variants"]) for found in breaks) == 200
    assert len(looked_at) < 400


def random_spec(pick, forms):
    def by_form(choices):
        return f"[{', '.join(str(pick.choice(choices)) for _ in range(forms))}][form]"

    def condition():
        a, b, c = *pick.sample("mnk", 2), pick.randrange(2, 9)
        return pick.choice(
            ["true"] * 6
            + [f"{a} <= {b}", f"{a} > {b}", f"{a} % {c} != 1", f"{a} * {b} < {c * 9}"]
            + [f"ceil_div({a}, {c}) <= 3", f"({a} > {c} or {b} % 2 == 0)", f"{a} - {b} != {c}"]
            + [f"({a} - {c}) // 3 != -1", f"{a} & {c} != 2", f"max({a}, {b}) > 1"]
        )

    def limits():
        lows, highs, steps = [1, 1, 1, 2], [6, 9, 12, 12, 12], [1, 1, 1, 1, 2, 3]
        return {"min": by_form(lows), "max": by_form(highs), "multiple_of": by_form(steps)}

    return {
        "tune": {"form": list(range(forms))},
        "dims": {"m": limits(), "n": limits()},
        "args": {
            "out": {"output": "f32", "shape": ["m", "n"]},
            "k": {"scalar": "i32", "min": by_form([-2, -2, 0]), "max": by_form([3, 5, 5])},
        },
        "when": " or ".join(f"(form == {form} and {condition()})" for form in range(forms)),
    }


@pytest.mark.parametrize("seed", range(6))
def test_random_specs_against_trying_every_call(make, seed):
    def taken(bundle):
        kernel = runtime.load(bundle)["k"]
        return {
            (m, n, k)
            for m, n, k in itertools.product(range(1, 13), range(1, 13), range(-2, 6))
            if kernel.supports(runtime.Tensor(1 << 32, "f32", (m, n)), k, device="sm_90")
        }

    pick = random.Random(seed)
    bundles = [make(random_spec(pick, forms)) for forms in (1, 1, 2, 3, 6)]
    calls, verdicts = {bundle: taken(bundle) for bundle in bundles}, set()
    for old, new in itertools.permutations(bundles, 2):
        found, lost = finding.find_breaks(open_store(old), open_store(new)), calls[old] - calls[new]
        shown = [each["call"]["args"] for each in found["breaks"]]
        assert {(*args["out"]["shape"], args["k"]) for args in shown} <= lost
        assert (bool(shown), found["unproven"]) == (bool(lost), [])
        verdicts.add(bool(lost))
    assert True in verdicts
