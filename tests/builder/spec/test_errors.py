"""A bad spec gets its file and line, its key, what was expected, and exit status 2."""

import random
import re

import pytest

from builder._spec import expansion, expressions, parser
from builder._spec import yaml_nodes as nodes
from tests.support.commands import ROOT, run_builder
from tests.support.projects import run_here, write_spec

GOOD = """\
name: scale
entry: kernel.py:fill
targets: [sm_90a]
matrix:
  dtype: [bf16, f16]
  hidden: [64, 128]
dims:
  m: {}
args:
  x: {input: dtype, shape: [m, hidden]}
  k: {scalar: i32}
"""
TENSOR, SCALAR = "{input: dtype, shape: [m, hidden]}", "{scalar: i32}"


def changed(old, new):
    assert old in GOOD
    return GOOD.replace(old, new)


def tensor(more):
    return changed(TENSOR, f"{TENSOR[:-1]}, {more}}}")


def scalar(more):
    return changed(SCALAR, f"{SCALAR[:-1]}, {more}}}")


def lines(template, count):
    return "".join(template.format(i=i, before=i - 1) for i in range(1, count + 1))


# (the spec, what follows its file's name, words of the message)
MISTAKES = [
    (tensor("in_place: [k]"), "10: args.x", "`in_place` goes on the tensor that is written"),
    (tensor("overlaps: some"), "10: args.x.overlaps", "use `in_place`"),
    (
        GOOD + "  y: {output: f32, shape: [m], in_place: k}",
        "12: args.y.in_place",
        "tensor argument (x)",
    ),
    (
        GOOD + "  y: {output: f32, shape: [m], in_place: X}",
        "12: args.y.in_place",
        "Did you mean 'x'",
    ),
    ("", "1", "the file is empty"),
    ("# a comment\n---\n", "1", "the file is empty"),
    (f"```yaml\n{GOOD}```\n", "1", "a Markdown fence"),
    ("- name: scale\n", "1", "expected a mapping"),
    (GOOD + "name: again\n", "12: name", "duplicate key; it is also on line 1"),
    (changed("  m: {}", "  m: {min: 1, min: 2}"), "8: min", "duplicate key"),
    (GOOD + "---\n" + GOOD, "13: name", "duplicate kernel name 'scale'"),
    (changed("  hidden", "\thidden"), "6", "a tab stands here"),
    (changed("  dtype", "\tdtype"), "5", "a tab stands here"),
    (changed("  hidden: ", "  hidden:\xa0"), "6", "no-break space"),
    ((GOOD + "# café\n").encode("cp1252"), "12", "not UTF-8"),
    (GOOD + "\0", "12", "not valid YAML"),
    (GOOD + 'description: "\\U00110000"', "1", "not valid YAML"),
    (changed("[64, 128]", "[64, 128"), "7", "from line 6"),
    (changed("[64, 128]", "*sizes"), "6", "no finished anchor"),
    (changed("[64, 128]", "&a [*a]"), "6", "no finished anchor"),
    (GOOD + "<<: 3\n", "12: <<", "expected a mapping"),
    (GOOD + "let: !!python/object/apply:os.getpid []\n", "12", "tag"),
    (scalar("value: min(m, 4)"), "11", "cut at a comma"),
    (scalar("if: hidden in [64, 128]"), "11", "needs quotes"),
    (changed("[m, hidden]", "m, hidden"), "10: hidden", "a comma starts the next key"),
    (changed("m: {}", "m:"), "8: m", "no value"),
    (changed("m: {}", "m: {min:0}"), "8", "needs a space"),
    (GOOD + "where:\n  -\n", "13", "no value"),
    (changed("matrix", "matrx"), "4: matrx", "Did you mean 'matrix'?"),
    (changed("shape", "shap"), "10: args.x.shap", "Did you mean 'shape'?"),
    (changed("input", "inptu"), "10: args.x.inptu", "Did you mean 'input'?"),
    (changed("m: {}", "m: {multiple: 2}"), "8: dims.m.multiple", "Did you mean 'multiple_of'?"),
    (changed("i32", "bfloat61"), "11: args.k.scalar", "Did you mean"),
    (changed("f16]", "flaot16]"), "10: args.x.input", "Did you mean 'float16'?"),
    (changed("sm_90a", "sm_90b"), "3: targets", "Did you mean 'sm_90"),
    (changed("[sm_90a]", "sm_80, sm_90a"), "3: targets", "Write a list: [sm_80, sm_90a]"),
    (changed("[sm_90a]", "[]"), "3: targets", "at least one target"),
    (changed("targets: [sm_90a]\n", ""), "1: targets", "missing"),
    (changed("scale", "a/b"), "1: name", "letters, digits"),
    (changed("kernel.py:fill", "kernel.py"), "2: entry", "file.py:Name"),
    (changed("kernel.py", "kernal.py"), "2: entry", "Did you mean 'kernel.py'?"),
    (changed("kernel.py", "k" * 5000 + ".py"), "2: entry", "there is none"),
    (changed("[64, 128]", "[]"), "6: matrix.hidden", "no variant is left"),
    (changed("[64, 128]", "64, 128"), "6: matrix.hidden", "Write [64, 128]"),
    (changed("[64, 128]", "[64, 64]"), "6: matrix.hidden", "listed twice"),
    (changed("[64, 128]", "[4,096]"), "6: matrix.hidden", "not 4,096"),
    (changed("[m, hidden]", "[m, 1,024]"), "10: args.x.shape", "leading zero"),
    (changed("[64, 128]", "[.nan]"), "6: matrix.hidden", "finite"),
    (changed("[64, 128]", "[{a: 1}]"), "6: matrix.hidden", "expected a number"),
    (changed("f16]", "bfloat16]"), "5: matrix.dtype", "listed twice"),
    (GOOD + "tune: {act: [silu, False]}\n", "12: tune.act", "YAML reads False as a boolean"),
    (GOOD + "tune: {on: [yes, no]}\nwhere: on\n", "13: where", "yes, no, on and off are text"),
    (GOOD + "tune: {m: [1]}\n", "8: dims.m", "already declared as tune.m on line 12"),
    (GOOD + "tune: {sm: [1]}\n", "12: tune.sm", "already has a meaning"),
    (GOOD + "tune: {tile-m: [1]}\n", "12: tune.tile-m", "letters, digits and underscores"),
    (GOOD + "defaults: {hidden: 32}\n", "12: defaults.hidden", "one of the axis's values"),
    (GOOD + "defaults: {hiden: 64}\n", "12: defaults.hiden", "Did you mean 'hidden'?"),
    (GOOD + "where:\n- hidden > 0\n- hidden > 999\n", "14: where", "no variant is left"),
    (GOOD + "where: m > 1\n", "12: where", "unknown name 'm'"),
    (GOOD + "where: hiden > 1\n", "12: where", "Did you mean 'hidden'?"),
    (GOOD + "where: hidden = 64\n", "12: where", "expected an expression"),
    (GOOD + "where: 1 // (hidden - 128)\n", "12: where", "(For dtype=bf16, hidden=128, sm_90a.)"),
    (GOOD + "where: dtype < 3\n", "12: where", "needs a number, got the dtype bf16"),
    (GOOD + "where: mni(1, 2)\n", "12: where", "Did you mean 'min'?"),
    (GOOD + "let: {a: b, b: a}\n", "12: let.a", "defined by itself"),
    (GOOD + "init: {act: tanh}\n", "12: init.act", "{text: tanh}"),
    (GOOD + "env: {CUTE_DSL_ARCH: sm_80}\n", "12: env.CUTE_DSL_ARCH", "sets this variable"),
    (GOOD + "env: {PYTHONPATH: lib}\n", "12: env.PYTHONPATH", "Set it in the shell"),
    (GOOD + "options: --gpu-arch sm_80\n", "12: options", "decides --gpu-arch itself"),
    (GOOD + "device: {sms: 132}\n", "12: device.sms", "sm_count"),
    (GOOD + "device: {sm_count: 0}\n", "12: device.sm_count", "an integer from 1"),
    (GOOD + "pdl_without_wait: 3\n", "12: pdl_without_wait", "true, false"),
    (changed("m: {}", "m: {}\n  n: {}") + "when: n > 1\n", "13: when", "the dim n has no value"),
    (changed("m: {}", "m: {bits: 16}"), "8: dims.m.bits", "32 or 64"),
    (changed("m: {}", "m: {min: 9, max: 15, multiple_of: 8}"), "8: dims.m", "no multiple of 8"),
    (changed(", shape: [m, hidden]", ""), "10: args.x", "the key `shape`"),
    (changed("input: dtype, ", ""), "10: args.x", "the argument's kind"),
    (changed("[m, hidden]", "[m, 0]"), "10: args.x.shape", "an integer from 1"),
    (changed("[m, hidden]", "[m / 2]"), "10: args.x.shape", "each extent"),
    (changed("[m, hidden]", "[_]"), "10: args.x.shape", "unknown name '_'"),
    (tensor("output: dtype"), "10: args.x", "one kind"),
    (tensor("strides: [1]"), "10: args.x.strides", "expected 2 strides"),
    (tensor("align: 12"), "10: args.x.align", "a power of two"),
    (tensor("large: true"), "10: args.x.large", "a free 64-bit outer stride"),
    (tensor("if: m > 1"), "10: args.x.if", "known at build time"),
    (tensor("param: k"), "11: args.k", "already binds"),
    (scalar("default: 1.5"), "11: args.k.default", "a value that i32 can hold"),
    (scalar("default: 0, min: 1"), "11: args.k.default", "within min, max"),
    (scalar("min: 2, max: 1"), "11: args.k", "min <= max"),
    (scalar("value: m, default: 1"), "11: args.k.default", "does not pass"),
    (scalar("value: k + 1"), "11: args.k", "defined by itself"),
    (scalar("value: 2 ** m"), "11: args.k.value", "a fixed right side"),
    (changed(SCALAR, "{const: m}"), "11: args.k.const", "known at build time"),
    (changed(SCALAR, "straem"), "11: args.k", "Did you mean 'stream'?"),
    (changed("  k:", "  device:"), "11: args.device", "reserved name"),
]
LIMITS = [
    (GOOD + "#" * nodes.MAX_FILE_BYTES, "1", "at most 1048576 bytes"),
    (GOOD + "x-a: " + "[" * 100_000, "12", "at most 32 levels"),
    (GOOD + "x-0: &a0 [1]\n" + lines("x-{i}: &a{i} [*a{before}]\n", 99), "42", "32 levels"),
    (
        GOOD + "x-0: &a0 [1]\n" + lines("x-{i}: &a{i} [" + "*a{before}, " * 9 + "]\n", 20),
        "18",
        "200000 values",
    ),
    (GOOD + f"x-a: &a {'1+' * 1999}1\nx-b: [{'*a, ' * 9999}]\n", "13", "200000 values"),
    (GOOD + f"where: {'1+' * expressions.MAX_LENGTH}1\n", "12: where", "at most 4000 characters"),
    (GOOD + f"where: {'1+' * 1500}1\n", "12: where", "expected an expression"),
    (GOOD + f"where: {'(' * 1000}1{')' * 1000}\n", "12: where", "expected an expression"),
    (GOOD + f"where: {'not ' * 100}1\n", "12: where", "at most 64 deep"),
    (GOOD + "where: 9 ** 9 ** 9 ** 9\n", "12: where", "out of range"),
    (GOOD + "where: 1 << 10 ** 12\n", "12: where", "out of range"),
    (GOOD + "where: (1,) * 10 ** 12\n", "12: where", "needs a number"),
    (GOOD + f"when: {'abs(' * 50}m{')' * 50} > 1\n", "12: when", "20000 parts"),
    (GOOD + "when:\n" + "- m > 1\n" * 2000, "141: when", f"{parser.MAX_LIST_ITEMS} items"),
    (GOOD + "let:\n  a0: 1\n" + lines("  a{i}: a{before}\n", 40), "45: let.a32", "at most 32"),
    (
        GOOD + "where: a30\nlet:\n  a0: 1\n" + lines("  a{i}: a{before}, a{before}\n", 30),
        r"\d+: let.a\d+",
        "20000 parts",
    ),
    (
        GOOD + "where: a30\nlet:\n  a0: 1\n" + lines("  a{i}: a{before}" + "+1" * 60 + "\n", 30),
        r"\d+: let.a\d+",
        "nested too deeply",
    ),
    (GOOD + "tune:\n" + lines("  t{i}: 1\n", 70), "82: tune.t70", "at most 64 axes"),
    (GOOD + f"tune: {{t: {'a' * 5000}}}\n", "12: tune.t", "4000 characters"),
    (GOOD + "tune:\n" + lines("  t{i}: [1, 2]\n", 60), "5: matrix.dtype", "100000 combinations"),
    (
        GOOD + "where: true\ntune:\n" + lines("  t{i}: [1, 2]\n", 60),
        "5: matrix.dtype",
        f"{expansion.MAX_COMBINATIONS} combinations",
    ),
    (GOOD + "where: true\ntune:\n" + lines("  t{i}: [1, 2]\n", 15), "12: where", "100000 variants"),
    (changed("[m, hidden]", str([1] * 99)), "10: args.x.shape", "axes"),
    (GOOD + lines("  k{i}: {{scalar: i32}}\n", 999), "1: name", "arguments"),
]
CASES = MISTAKES + LIMITS


def test_the_spec_that_the_mistakes_start_from_is_good(tmp_path):
    assert run_here("check", write_spec(tmp_path, GOOD)).status == 0


@pytest.mark.parametrize(("content", "place", "words"), CASES, ids=[case[2] for case in CASES])
def test_a_bad_spec_is_named_by_line_key_and_cause(tmp_path, content, place, words):
    path = write_spec(tmp_path, content)
    status, stdout, stderr = run_here("check", path)
    assert (status, stdout) == (2, "")
    assert re.match(rf"error: {re.escape(str(path))}:{place}: ", stderr), stderr
    assert words in stderr


def test_build_refuses_a_bad_spec_before_it_writes_anything(tmp_path):
    path = write_spec(tmp_path / "specs", changed("matrix", "matrx"))
    result = run_builder("build", path, "--out", tmp_path / "out", status=2)
    assert result.stderr.startswith(f"error: {path}:4: matrx: unknown key")
    assert not (tmp_path / "out").exists()


def test_each_bad_file_is_reported_and_so_is_a_name_in_two_files(tmp_path):
    for name, content in {"a.yaml": GOOD, "b.yml": GOOD, "c.yaml": ""}.items():
        write_spec(tmp_path, content, name)
    status, _, stderr = run_here("check", tmp_path)
    assert status == 2
    assert (
        f"b.yml:1: name: duplicate kernel name 'scale'; it is also at {tmp_path}/a.yaml:1" in stderr
    )
    assert "c.yaml:1: the file is empty" in stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["missing"], "expected a spec file or a folder"),
        (["empty"], "found none"),
        (["specs", "--only", "scael"], "Did you mean 'scale'?"),
        (["specs", "--target", "sm_100a"], "they have sm_90a"),
        (["specs", "--target", "sm_91a"], "Did you mean 'sm_90a'?"),
        (["specs", "--variant", "hidden=3"], "no variant matches"),
        (["specs", "--variant", "hidden"], "AXIS=VALUE"),
        (["specs", "-j", "0"], "a whole number from 1"),
        (["specs", "--timeout", "nan"], "seconds above 0"),
        (["specs", "--shard", "0/2"], "I from 1 to N"),
        (["specs", "--shard", "3/2"], "I from 1 to N"),
        (["specs", "--shard", "1/2", "--variant", "hidden=64"], "Drop one"),
        (["specs", "--scheduler", ""], "expected an address"),
        (["specs", "--out", "specs/kernel.py"], "expected a folder"),
        (["specs", "--out", "site"], "is not a bundle's"),
    ],
)
def test_wrong_usage_exits_with_2(tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    write_spec(tmp_path / "specs", GOOD)
    (tmp_path / "empty").mkdir()
    write_spec(tmp_path / "site", '{"icons": []}', "manifest.json")
    status, _, stderr = run_here("build", *flags)
    assert status == 2
    assert words in stderr


@pytest.mark.parametrize(
    "code",
    [
        "__import__('os').mkdir('ran')",
        "open('ran', 'w')",
        "().__class__",
        "[a for a in (1,)]",
        "(lambda: 1)()",
        "f'{hidden}'",
        "(a := 1)",
    ],
)
def test_an_expression_runs_no_code(tmp_path, monkeypatch, code):
    monkeypatch.chdir(tmp_path)
    status, _, stderr = run_here("check", write_spec(tmp_path, f'{GOOD}where: "{code}"\n'))
    assert status == 2
    assert "is not allowed" in stderr or "unknown function" in stderr
    assert not (tmp_path / "ran").exists()


def test_check_imports_no_kernel(tmp_path):
    path = write_spec(tmp_path, GOOD)
    (tmp_path / "kernel.py").write_text("raise SystemExit(9)")
    assert run_here("check", path).status == 0


def test_seeded_damage_to_real_specs_never_escapes_as_an_exception(tmp_path):
    files = [
        "specs/rmsnorm/rmsnorm.yaml",
        "specs/tile_copy/tile_copy.yaml",
        "tests/kernels/probes/echo.yaml",
    ]
    texts = [(ROOT / file).read_text().replace("echo.py", "kernel.py") for file in files]
    documents = [re.split(r"([\w.]+)", part) for text in texts for part in text.split("---\n")]
    odd = [
        "null",
        "true",
        "-1",
        "0",
        "1.5",
        ".inf",
        ".nan",
        "[]",
        "{}",
        "[[1]]",
        "_",
        "''",
        "9" * 30,
    ]
    odd += ["{text: a}", "{list: [1]}", "{import: 'a:b'}", "sm_count", "count", "if", "value"]
    rng, statuses = random.Random(0), set()
    for _ in range(300):
        pieces = list(rng.choice(documents))
        for _ in range(rng.choice([1, 1, 2])):
            pieces[rng.randrange(1, len(pieces), 2)] = rng.choice(rng.choice([odd, pieces[1::2]]))
        path = write_spec(tmp_path, "".join(pieces))
        status, _, stderr = run_here("check", path)
        assert status == 0 or re.match(rf"error: {re.escape(str(path))}:\d+: ", stderr), stderr
        statuses.add(status)
    assert statuses == {0, 2}
