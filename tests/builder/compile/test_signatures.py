"""Every kind of signature that libraries have builds, and passes on the right values."""

import struct

import pytest

import runtime
from tests.support.arrays import raw
from tests.support.commands import ROOT
from tests.support.in_worker import outcomes

OUT = raw("i64", 32)


@pytest.fixture(scope="module")
def bundle(build_once):
    return runtime.load(build_once("signatures", ROOT / "tests/kernels/guests/signatures.yaml"))


def shown(kernel, *args, **kwargs):
    """The values that the entry passed to `show`."""
    (launch,) = kernel.explain(*args, **kwargs, device="sm_90").launches
    out, *words = (struct.unpack("<q", param)[0] for param in launch.params)
    assert out == OUT.address
    return [word - (index << 56) for index, word in enumerate(words)]


@pytest.mark.parametrize(
    ("case", "dtype", "shape", "strides"),
    [
        ("rank0", "f16", (), ()),
        ("fixed", "f16", (3, 5), (5, 1)),
        ("column_major", "f16", (7, 9), (1, 12)),
        ("wide", "f16", (70, 9), (24, 1)),
        ("divisible", "f16", (16, 9), (9, 1)),
        ("broadcast", "f16", (7, 9), (0, 1)),
        *[(dtype, dtype, (7, 9), (9, 1)) for dtype in ("f8e5m2", "f8e8m0", "bool")],
    ],
)
def test_a_tensor_arrives_with_its_layout(bundle, case, dtype, shape, strides):
    tensor = raw(dtype, *shape, strides=strides)
    words = shown(bundle["tensor"].select(case=case), OUT, tensor)
    assert words == [tensor.address, *shape, *strides]


def test_the_free_stride_of_a_fixed_unit_extent_takes_any_value(bundle):
    tensor = raw("f16", 1, 9, strides=(13, 1))
    address, *shape, outer, inner = shown(bundle["tensor"].select(case="unit_extent"), OUT, tensor)
    assert (address, shape, inner) == (tensor.address, [1, 9], 1)
    assert outer % 8 == 0  # as the compiler was promised


def test_text_enums_functions_dtypes_and_objects_are_constants(bundle):
    assert shown(bundle["constants"], OUT) == [4, 22, 33, 8, 16, 64, 128]


def test_python_numbers_that_stay_parameters_keep_their_values(bundle):
    assert shown(bundle["python_numbers"], OUT) == [1 << 40, -7, 12, 1, 9]


def test_a_counted_argument_is_a_tuple_or_a_list_as_annotated(bundle):
    a, b = raw("f32", 6), raw("f32", 6)
    words = shown(bundle["sequences"], OUT, [a, b], [3, 4, 5], [4096, 8192])
    assert words == [1, 1, 0, a.address, 6, 1, b.address, 6, 1, 3, 4, 5, 4096, 8192]


def test_annotations_may_be_strings(bundle):
    assert shown(bundle["quoted"], OUT, [8, 9]) == [4, 1 << 40, 1, 8, 9]


def test_keyword_only_and_positional_only_parameters(bundle):
    assert shown(bundle["keywords"], 1 << 35, 2, OUT) == [2, 1 << 35, 5, 6]


def test_unused_parameters_do_not_shift_the_others(bundle):
    assert shown(bundle["unused"], OUT, raw("f32", 3), 1, 4096, 77, 2.0) == [77]


def test_structs_nest(bundle):
    table = raw("i32", 21)
    words = shown(bundle["nested"], OUT, table=table, count=5, window=6)
    assert words == [5, 11, -1, table.address, 21, 1, -1, 3, -1, 6]


def test_a_constructor_takes_objects(bundle):
    assert shown(bundle["configured"], OUT) == [64, 128, 4, 22, 1, 2, 3]


@pytest.mark.parametrize(("form", "words"), [("method", [11, 3]), ("partial", [3, 7, 8, 6])])
def test_a_factory_may_return_a_method_or_a_partial(bundle, form, words):
    assert shown(bundle["adapted"].select(form=form), OUT, 3) == words


@pytest.mark.parametrize("kind", ["driver", "runtime", "optional", "quoted", "ambient"])
def test_each_stream_type_gets_the_callers_stream(bundle, driver, kind):
    driver.use_device(0)
    kernel = bundle["ambient_stream"] if kind == "ambient" else bundle["streamed"].select(kind=kind)
    kernel(OUT, stream=0xABC0)
    assert [launch.stream for launch in driver.launches()] == [0xABC0]


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ("narrow", "wide: the spec makes it a scalar of type i32, but the entry declares `wide: I"),
        ("unsigned", "a scalar of type u64, but the entry declares `wide: Int64`"),
        ("integer", "a scalar of type i32, but the entry declares `real: Float32`"),
        ("constexpr", "declares `fixed: Constexpr`. Give it the declared type, or use `const`"),
        ("tensor_for_scalar", "a tensor of i64, but the entry declares `wide: Int64`"),
        ("quoted_narrow", "declares `wide: Int64`"),
        ("quoted_constexpr", "declares `fixed: Constexpr`"),
        ("computing_struct", "computes with a run-time scalar"),
        ("misspelt", "has no parameter 'wyde'; it has out, wide, fixed, real, group. Did you"),
        ("incomplete", "needs the parameter 'n', which has no default"),
        ("kernel_as_entry", "`copy` is decorated with @cute.kernel"),
        ("undecorated", "must be decorated with @cute.jit"),
    ],
)
def test_a_spec_that_disagrees_with_its_entry_fails(kernel, words):
    error = outcomes("tests/kernels/guests/hosts.yaml")[kernel].error
    assert words in error
    assert "_compile" not in error
