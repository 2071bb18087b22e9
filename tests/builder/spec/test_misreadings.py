"""What people type is read as they meant it, or refused with the cause."""

import pytest

from builder._errors import SpecError
from runtime._formats.dtypes import DTYPES
from tests.support.projects import expand_text, spec

HEAD = "name: k\nentry: kernel.py:fill\ntargets: sm_90a\ndims: {n: {}}\n"
ARGS = "args:\n  x: {output: f32, shape: [n]}\n  seed: {scalar: i32}\n"


def values_of(tmp_path, values, more=""):
    jobs = expand_text(tmp_path, spec(values=values, more=more)).jobs
    return [job.recipe.bindings[1].value for job in jobs]


def init_of(tmp_path, text):
    (job,) = expand_text(tmp_path, spec(values=6, more=f"init:\n  a: {text}\n")).jobs
    return job.recipe.init["a"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("[None, silu]", [None, "silu"]),
        ("[None, half]", [None, DTYPES["f16"]]),
        ("[[1, None]]", [(1, None)]),
        ("['None', {text: none}]", ["None", "none"]),
        ("[none, mean]", ["none", "mean"]),
        ("['none', 128]", ["none", 128]),
        ('["a,\tb", 正\u3000規]', ["a,\tb", "正\u3000規"]),
        ("[16, 384]", [16, 384]),
        ("[16,32]", [16, 32]),
        ("[64,128]", [64, 128]),
        ("[128,256,512, 1024]", [128, 256, 512, 1024]),
        ("[96,256]", [96, 256]),
        ("[512,768,1024]", [512, 768, 1024]),
        ("[100,200,300]", [100, 200, 300]),
        ("[8,16,384]", [8, 16, 384]),
        ("[[3,224,224]]", [(3, 224, 224)]),
    ],
)
def test_axis_values(tmp_path, typed, meant):
    assert values_of(tmp_path, typed) == meant


def test_none_is_a_default_and_a_condition_in_either_spelling(tmp_path):
    text = spec(values="[1, None]", more="defaults: {value: None}")
    assert expand_text(tmp_path, text).interface.axes[0].default == (None,)
    text = f"{HEAD}matrix: {{bias: [none, f16]}}\n{ARGS}"
    text += "  b: {input: bias, shape: [n], if: bias != none}\n"
    assert [job.params["bias"] for job in expand_text(tmp_path, text).jobs] == ["none", "f16"]


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("[16,384]", "write 16384 and not 16,384. If 2 values are meant, write 16, 384"),
        ("[4096, 8,192]", "write 8192"),
        ("[8,192,16,384]", "write 8192"),
        ("[32000, 50,257]", "write 50257"),
        ("[50,257, 128,256]", "write 50257"),
        ("[512, 1,500]", "write 1500"),
        ("[128,256, 4096]", "write 128256"),
        ("\n  - 50,257", "write 50257"),
        ("\n  - 128,256", "write 128256"),
        ("50,257", "write 50257"),
        ("[14,336]", "write 14336"),
        ("[[2, 32,768]]", "write 32768"),
        ("65,536", "write 65536"),
        ("\n  - 16,384", "write 16384"),
        ("[2^20]", "plain digits"),
        ("[none, 128]", "Write null"),
        ('["\\e[2J"]', "no control code"),
    ],
)
def test_doubtful_axis_values(tmp_path, typed, words):
    with pytest.raises(SpecError, match=r"spec.yaml:\d: matrix.value") as error:
        values_of(tmp_path, typed)
    assert words in str(error.value)


@pytest.mark.parametrize(
    "condition",
    [
        *("n <= 2^20", "n <= 2 ^ 31 - 1", "n < 4*1024^2", "n < 10^6", "n % 2^4 == 0", "n < 4^5"),
        *("n < 4 ^ 10", "n < 16 ^ 3", "n < 4^seed", "n < 3^seed"),
        *("n < 2^seed", "n^2 < 99", "n ^ 2 < 99", "(n + 1)^2 < 99", "n ^ -0.5 < 1"),
    ],
)
def test_a_caret_that_stands_for_a_power_is_refused(tmp_path, condition):
    with pytest.raises(SpecError, match=r"when: .*\*\*"):
        expand_text(tmp_path, f"{HEAD}{ARGS}when: {condition}\n")


@pytest.mark.parametrize(
    "text",
    ["value ^ 2", "value^1", "1 ^ value", "0x2^20", "5 ^ 3", "value >> 2 ^ value", "'2^20'"],
)
def test_real_uses_of_the_caret_keep_their_meaning(tmp_path, text):
    assert init_of(tmp_path, f'"{text}"') == eval(text, {"value": 6})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("when: n <= 16,384", "write 16384"),
        ("when: n in [1,000]", "write 1000"),
        ("when: [n <= 50,257]", "expected a condition.*write 50257"),
        ("where: [sm > 80, sm < 1,500]", "expected a condition"),
        ("let:\n  most: 50,257", "write 50257"),
        ("when: n <= 100,500", "always true"),
        ("where: sm > 80, sm < 90", "always true"),
        ("let: {most: 16,384}", "write 16384"),
        ("let:\n  most: 16,384", "write 16384"),
    ],
)
def test_a_comma_that_would_change_an_expression_is_refused(tmp_path, line, words):
    with pytest.raises(SpecError, match=words):
        expand_text(tmp_path, f"{HEAD}{ARGS}{line}\n")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ('{text:\t"a,\tb:\tc\t#  #"}\t# note', "a,\tb:\tc\t#  #"),
        ("{text: 'a,\t'}", "a,\t"),
        ("\n    text: |\t# note\n      a,\tb\t# c\n\t", "a,\tb\t# c\n"),
    ],
)
def test_a_tab_in_text_stays(tmp_path, typed, meant):
    text = spec(values=6) + f"init:\n  a: {typed}\n"
    assert expand_text(tmp_path, text).jobs[0].recipe.init == {"a": meant}


@pytest.mark.parametrize("note", ["", "# to do", "a\xa0b", ">\n  a\n\n  b\xa0c"])
def test_a_description_may_be_empty_or_any_prose(tmp_path, note):
    assert len(expand_text(tmp_path, f"description: {note}\n{spec()}").jobs) == 2


def test_a_whole_float_is_an_integer_where_one_is_needed(tmp_path):
    def recipe(*numbers):
        text = HEAD.replace("{}", f"{{max: {numbers[0]}}}") + "args:\n"
        text += f"  x: {{output: f32, shape: [n, {numbers[1]}], align: {numbers[2]}}}\n"
        text += f"  k: {{scalar: i64, max: {numbers[3]}}}\n"
        return repr(expand_text(tmp_path, text).jobs[0].recipe)

    assert recipe("1e5", "1e3", "32.0", "1e18") == recipe(10**5, 1000, 32, 10**18)
    for numbers in (("1.5", 1, 32, 1), (1, 1, 32, "9.007199254740993e17")):
        with pytest.raises(SpecError, match="max: expected"):
            recipe(*numbers)
