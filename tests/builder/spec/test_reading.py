"""What a good spec means, however it is typed."""

import json

import pytest
import yaml

from builder._spec.selection import Selection, select
from builder._spec.values import Invocation, Reference
from runtime._formats.dtypes import DTYPES
from tests.support.projects import expand_text, run_here, spec, write_spec

PLAIN = """\
name: scale
entry: kernel.py:fill
targets: [sm_90a]
matrix:
  dtype: [bf16]
  hidden: [64, 128]
where: [hidden > 1]
dims:
  m: {}
args:
  x: {input: dtype, shape: [m, hidden]}
  out: {output: dtype, shape: [m, hidden]}
  w: {input: f32, shape: [hidden]}
  eps: {scalar: f32, default: 0.000001}
  stream: stream
"""
HEAD = "name: k\nentry: kernel.py:fill\ntargets: sm_90a\n"


def typed(old, new):
    assert old in PLAIN
    return PLAIN.replace(old, new)


SPELLINGS = {
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "crlf": typed("\n", "\r\n"),
    "cr": typed("\n", "\r"),
    "comments": typed("\n", "  # größe: [, (\n\n"),
    "tabs that YAML allows": typed(": ", ":\t").replace("\n", "\t# note\n"),
    "markers": f"%YAML 1.2\n---\n{PLAIN}...\n---\n# nothing\n",
    "json": json.dumps(yaml.safe_load(PLAIN), indent=2),
    "block style": yaml.safe_dump(yaml.safe_load(PLAIN), sort_keys=False),
    "merge key": typed("x: {input: dtype, shape: [m, hidden]}", "x: {input: dtype, <<: *t}")
    .replace("name:", "x-t: &t {shape: [m, hidden]}\nname:")
    .replace("shape: [hidden]}", "shape: [hidden], <<: [*t]}"),
    "alias": PLAIN.replace("[m, hidden]", "&s [m, hidden]", 1).replace(": [m, hidden]", ": *s"),
    "single values": typed("[bf16]", "bf16")
    .replace("[sm_90a]", "sm_90a")
    .replace("[hidden]", "hidden"),
    "folded": typed("[hidden > 1]", ">\n  hidden\n  > 1"),
    "hex": typed("128", "0x80"),
    "shape as a tuple": typed("[m, hidden]", '"m, hidden"'),
    **{word: typed("bf16", word) for word in ("bfloat16", "torch.bfloat16", "BF16", '"bf16"')},
    **{word: typed("f32", word) for word in ("float32", "cutlass.Float32", "FP32", "float")},
    **{word: typed("sm_90a", word) for word in ("sm90a", "9.0a", "SM_90A", "90a", "sm_90a, 9.0a")},
    **{word: typed("0.000001", word) for word in ("1e-6", "1.0E-06", '"1e-6"', "10 ** -6")},
}


def meaning(expansion):
    return [(job.kernel, job.target, job.params, job.recipe) for job in expansion.jobs]


@pytest.mark.parametrize("libyaml", [True, False])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_means_the_same(tmp_path, monkeypatch, name, libyaml):
    monkeypatch.setattr(yaml, "__with_libyaml__", libyaml and yaml.__with_libyaml__)
    assert meaning(expand_text(tmp_path, SPELLINGS[name])) == meaning(expand_text(tmp_path, PLAIN))


def test_a_folder_gives_every_document_of_every_spec_once(tmp_path):
    folder = tmp_path / "mes noyaux é"
    write_spec(folder, spec("a") + "\ufeff---\n" + spec("größe"), "two.yml")
    write_spec(folder / "deeper", spec("हिन्दी.v-2"), "三.YAML")
    write_spec(folder / ".github", "on: push")
    write_spec(folder / "venv", "not: a spec")
    (folder / "venv/pyvenv.cfg").touch()
    (folder / "loop").symlink_to(folder)
    found = select([folder, folder / "two.yml"], Selection())
    assert [expansion.spec.name for expansion in found] == ["a", "größe", "हिन्दी.v-2"]


def test_axis_values_are_literals_by_yaml_1_2(tmp_path):
    values = "[no, 1e3, 0o17, null, half, bfloat16, 'true', {text: f16}, [1, f32], hidden + 1]"
    jobs = expand_text(tmp_path, spec(values=values)).jobs
    assert [job.recipe.bindings[1].value for job in jobs] == [
        *("no", 1000.0, 15, None, "half", DTYPES["bf16"], "true", "f16"),
        *((1, DTYPES["f32"]), "hidden + 1"),
    ]


@pytest.mark.parametrize("values", ["[yes, no]", "[4_096]", "[2 * 1024]", "[f32, flaot16]"])
def test_text_that_looks_like_something_else_gets_a_warning(tmp_path, values):
    status, _, stderr = run_here("check", write_spec(tmp_path, spec(values=values)))
    assert status == 0
    assert "spec.yaml:5: matrix.value: " in stderr
    assert "is text" in stderr


def test_where_keeps_variants_by_axis_let_and_target(tmp_path):
    more = "let: {twice: value * 2}\nwhere:\n- value != 0\n- 8 // twice > 1 or target == 'sm80'\n"
    text = spec(values="[0, 1, 4]", targets="[sm_80, sm_90a]", more=more)
    assert list(map(str, expand_text(tmp_path, text).jobs)) == [
        "fill[value=1] for sm_80",
        "fill[value=4] for sm_80",
        "fill[value=1] for sm_90a",
    ]


def test_init_options_env_and_device(tmp_path):
    more = """
    init:
      a: {text: tanh}
      b: [value, sm, sm_count]
      c: {list: [1]}
      d: {import: 'pkg.mod:Mode', attribute: "'FAST'"}
      e: {call: 'kernel.py:adding', args: [1], kwargs: {x: f16}}
      f: {dict: {text: 1}}
    options: [--opt-level 2, {value: "'--a' if value > 5 else ''"}]
    env: {B: '007', A: {value: value > 0}}
    device: {sm_count: 132 if sm == 90 else 108}
    """
    (job,) = expand_text(tmp_path, spec(values=3, more=more)).jobs
    assert job.recipe.init == {
        "a": "tanh",
        "b": (3, 90, 132),
        "c": [1],
        "d": Reference("pkg.mod", "Mode.FAST"),
        "e": Invocation(Reference("kernel.py", "adding"), (1,), {"x": DTYPES["f16"]}),
        "f": {"text": 1},
    }
    assert job.options == ("--opt-level", "2")
    assert (job.env, job.device) == ({"A": "1", "B": "007"}, {"sm_count": 132})


def test_tensors_get_the_safe_defaults(tmp_path):
    text = """
dims: {m: {}, pitch: {}}
args:
  x: {input: bf16, shape: [m, 8], strides: [_, 1]}
  y: {inout: i16, shape: [m, 8]}
  z: {output: f32, shape: [m, 8], strides: [pitch, 1]}
"""
    signature = expand_text(tmp_path, HEAD + text).jobs[0].recipe.signature
    x, y, z = signature.tensors
    assert (x.align, y.align, y.strides, x.large) == (16, 2, None, False)
    dims = {dim.name: (dim.bits, dim.min, dim.multiple_of) for dim in signature.dims}
    assert dims == {"m": (32, 1, 1), x.strides[0]: (64, 0, 8), z.strides[0]: (64, 0, 4)}


def test_an_axis_that_only_dims_or_when_use_still_gives_each_variant_its_own_limits(tmp_path):
    text = """
tune: {step: [2, 4], most: [64, 128]}
let: {limit: most}
dims: {m: {multiple_of: step}}
args: {x: {input: f32, shape: [m]}}
when: m <= limit
"""
    dims = [job.recipe.signature.dims[0] for job in expand_text(tmp_path, HEAD + text).jobs]
    assert [(d.multiple_of, d.max) for d in dims] == [(2, 64), (2, 128), (4, 64), (4, 128)]


@pytest.mark.parametrize(
    ("axes", "argument", "more", "inferred"),
    [
        ("a: [f16, f32]", "input: a, shape: [m]", "", "a"),
        ("a: [8, 16]", "input: f32, shape: [m, a * 2]", "", "a"),
        ("a: [8, 16]", "input: f32, shape: [w]", "let: {w: a + 1}", "a"),
        ("a: [true, false]", "input: f32, shape: [m], if: a", "", "a"),
        ("a: [true, false]", "scalar: f32, if: a", "", "a"),
        ("a: [1, 2]", "input: f32, shape: [m], count: a", "", "a"),
        ("a: [8]", "const: a", "", "a"),
        ("a: [8, 16], b: [1, 2]", "input: f32, shape: [a, b]", "", "ab"),
        ("a: [8, 16], b: [1, 2]", "input: f32, shape: [a]", "", "a"),
        ("a: [8, 16], b: [1, 2]", "input: f32, shape: [a * b]", "", ""),
        ("a: [8, 9]", "input: f32, shape: [a // 2]", "", ""),
        ("a: [1, 2]", "input: f32, shape: [m + a]", "", ""),
        ("a: [1, 2, 0]", "input: f32, shape: [m], if: a", "", ""),
        ("a: [true, false]", "scalar: f32, if: a, default: 1", "", ""),
        ("a: [f16, f32]", "scalar: a", "", ""),
        ("a: [f16, f32]", "pointer: a", "", ""),
        ("a: [1, 2]", "input: f32, shape: [m], strides: [a]", "", ""),
        ("a: [8, 16], b: [true, false]", "input: f32, shape: [a, b + 1 if a > 8 else 1]", "", "a"),
        ("a: [true, false]", "input: f32, shape: '[m, 8] if a else [8, m]'", "", ""),
        ("a: [8, 16], b: [1, 2]", "input: f32, shape: [a]", "where: b == 1", "a"),
        ("a: [1, 2]", "input: f32, shape: [m]", "when: m % 2 == a - 1", ""),
    ],
)
def test_an_axis_is_inferred_only_if_the_arguments_determine_it(
    tmp_path, axes, argument, more, inferred
):
    text = f"matrix: {{{axes}}}\ntune: {{t: [1, 2]}}\ndims: {{m: {{}}}}\n{more}\n"
    text += f"args:\n  x: {{{argument}}}\n  y: {{output: f32, shape: [m]}}\n"
    roles = {axis.name: axis.role for axis in expand_text(tmp_path, HEAD + text).interface.axes}
    assert roles.pop("t") == "tune"
    assert roles == {name: "inferred" if name in inferred else "selected" for name in roles}


def test_check_lists_the_variants_and_what_callers_must_select(tmp_path):
    path = write_spec(tmp_path, spec(targets="[sm_80, sm_90a]"))
    assert run_here("check", path, "--target", "8.0").stdout.splitlines() == [
        "fill: 2 variants; callers must select value",
        "  fill[value=1] for sm_80",
        "  fill[value=2] for sm_80",
    ]
    (kernel,) = json.loads(run_here("check", path, "--json").stdout)["kernels"]
    assert kernel["axes"] == {"value": "selected"}
    assert kernel["variants"][-1] == {"params": {"value": 2}, "target": "sm_90a"}


def test_init_writes_a_valid_spec_and_overwrites_nothing(tmp_path):
    assert run_here("init", tmp_path / "new one").status == 0
    assert run_here("check", tmp_path / "new one").stdout.startswith("scale: 4 variants")
    (tmp_path / "new one/kernel.py").write_text("mine")
    assert run_here("init", tmp_path / "new one").status == 2
    assert (tmp_path / "new one/kernel.py").read_text() == "mine"
