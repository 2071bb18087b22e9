"""The lifter, held to LLVM's own execution of the same function."""

import pytest

from builder._errors import VariantError
from builder._lift.host import lift
from runtime._errors import Refusal
from runtime._formats.interpreter import run
from tests.support.host_ir import FUNCTIONS, LAUNCH, host_function, lift_and_check
from tests.support.in_worker import outcomes
from tests.support.random_ir import random_host_function


def operations(program):
    return [instruction[0] for instruction in program.code]


def first_words(program, n):
    launches = run(program, [n, 1], FUNCTIONS)
    return [int.from_bytes(launch.params[0][:4], "little") for launch in launches]


@pytest.mark.parametrize("first", range(0, 150, 25))
def test_random_programs_agree_with_llvm(first):
    results = [lift_and_check(*random_host_function(seed)) for seed in range(first, first + 25)]
    assert all(coverage.samples >= 32 for _, coverage in results)
    assert sum(coverage.reached for _, coverage in results) > 100


def counting_loop(limit):
    return f"""
      br label %top
    top:
      %i = phi i32 [ 0, %start ], [ %next, %body ]
      %more = icmp ult i32 %i, {limit}
      br i1 %more, label %body, label %done
    body:
      %next = add i32 %i, 1
      br label %top
    done:
      store i32 %i, ptr %out
      {LAUNCH}
    """


@pytest.mark.parametrize(
    ("limit", "kept", "result"), [("5", False, 5), ("200", True, 200), ("%n", True, 9)]
)
def test_only_short_fixed_loops_are_unrolled(limit, kept, result):
    program, _ = lift_and_check(*host_function(counting_loop(limit), n="i32"))
    assert ("branch" in operations(program), first_words(program, 9)) == (kept, [result])


def test_constants_fold_terms_are_shared_and_dead_ones_go():
    body = f"""
      %factor = mul i32 3, 11
      %a = mul i32 %n, %factor
      %b = mul i32 33, %n
      %dead = sdiv i32 7, %n
      %sum = add i32 %a, %b
      store i32 %sum, ptr %out
      {LAUNCH}"""
    host, signature = host_function(body, n="i32")
    unsigned_n = signature.scalars[0]._replace(dtype="u32")  # so it needs no check for overflow
    program, _ = lift_and_check(host, signature._replace(scalars=(unsigned_n,)))
    assert operations(program) == ["mul", "add", "launch", "stop"]
    assert first_words(program, 5) == [330]


def test_a_division_by_zero_refuses_the_call():
    body = f"%q = sdiv i32 70, %n\n store i32 %q, ptr %out\n {LAUNCH}"
    program, _ = lift_and_check(*host_function(body, n="i32"))
    assert first_words(program, 7) == [10]
    with pytest.raises(Refusal, match="divides by zero"):
        first_words(program, 0)


@pytest.mark.parametrize("kind", ["half", "bfloat"])
def test_a_double_narrows_with_one_rounding(kind):
    """Rounding to a float first would lose the nudge above the tie."""
    tie = 1 + 2.0 ** (-11 if kind == "half" else -8)
    body = f"""
      %count = uitofp i32 %n to double
      %nudge = fmul double %count, 0x3C30000000000000
      %real = fadd double %nudge, {tie}
      %narrow = fptrunc double %real to {kind}
      store {kind} %narrow, ptr %out
      {LAUNCH}"""
    program, _ = lift_and_check(*host_function(body, n="i32"))
    assert first_words(program, 1 << 20)[0] == first_words(program, 0)[0] + 1


def test_a_plan_that_no_sample_can_launch_is_not_trusted():
    body = f"""
      %mixed = mul i64 %n, 6364136223846793005
      %hit = icmp eq i64 %mixed, 123456789
      br i1 %hit, label %yes, label %no\nyes:\n {LAUNCH}\n br label %no\nno:"""
    with pytest.raises(VariantError, match=r"cannot be checked: none of \d+ sample calls"):
        lift_and_check(*host_function(body, n="i64"))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("%p = call ptr @malloc(i64 8)", "calls malloc"),
        ("%w = zext i32 %n to i128", "uses the type i128"),
        ("%old = atomicrmw add ptr %out, i32 1 monotonic", "has the instruction `%old = atomicrmw"),
        ("%p = alloca i32, i32 %n", "sizes a host array by a run-time value"),
        ("%p = getelementptr i8, ptr %out, i64 64\n store i8 1, ptr %p", "outside one of its own"),
        ("call void %kernel()", "makes an indirect call"),
        ("store ptr %config, ptr %out", "passes to a kernel a host address"),
        (
            "%p = getelementptr i8, ptr %config, i64 32\n store i32 %n, ptr %p",
            "a stream of its own",
        ),
        (
            "%c = trunc i32 %n to i1\n br i1 %c, label %a, label %b\n"
            "a:\n br label %b\nb:\n br i1 %c, label %a, label %end\nend:",
            "has a loop with two ways in",
        ),
    ],
)
def test_other_code_fails_by_name(body, words):
    with pytest.raises(VariantError, match="which a launch plan cannot express") as caught:
        lift(*host_function(f"{body}\n {LAUNCH}", n="i32"))
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ("inexpressible-printf", "calls printf ('n is %d'), which a launch plan cannot express"),
        ("inexpressible-read", "reads or writes through an argument's memory"),
        ("inexpressible-write", "reads or writes through an argument's memory"),
        ("inexpressible-programmatic_event", "launches with a programmatic event"),
        ("inexpressible-launch_completion_event", "launches with a launch completion event"),
        ("inexpressible-nothing", "launches no kernel"),
        ("looked_up", "indexes a host array by a run-time value"),
    ],
)
def test_what_a_compiled_host_function_cannot_do_fails_by_name(kernel, words):
    assert words in outcomes("tests/kernels/guests/hosts.yaml")[kernel].error
