"""The build-time check catches a wrong plan, and launches that would go wrong on the GPU."""

from dataclasses import replace

import pytest

from builder._check.compare import PlanMismatch, check_plan
from builder._check.functions import describe_functions
from builder._check.ptx import Ptx
from builder._compile.planning import make_plan
from builder._errors import VariantError
from runtime._errors import Refusal
from runtime._formats.interpreter import run
from runtime._formats.plan import CLUSTER, PDL
from runtime._formats.targets import find_target
from tests.support.in_worker import outcomes


def built(name):
    return outcomes("tests/kernels/guests/hosts.yaml")[name]


def put(items, index, item):
    return (*items[:index], item, *items[index + 1 :])


def with_instruction(program, name, change):
    """Changes the last of that name."""
    index = max(i for i, instruction in enumerate(program.code) if instruction[0] == name)
    return program._replace(code=put(program.code, index, change(program.code[index])))


def with_site(program, index, **changes):
    site = program.sites[index]
    site = site._replace(**{key: change(getattr(site, key)) for key, change in changes.items()})
    return program._replace(sites=put(program.sites, index, site))


def with_map(program, **changes):
    (site,) = program.maps
    fields = {key: change(site.arguments) for key, change in changes.items()}
    return program._replace(maps=(site._replace(arguments=site.arguments._replace(**fields)),))


def with_constant(program, old, new):
    return program._replace(constants=put(program.constants, program.constants.index(old), new))


def without(key):
    return lambda attributes: tuple(item for item in attributes if item[0] != key)


def with_param(index, **changes):
    def change(params):
        fields = {key: edit(getattr(params[index], key)) for key, edit in changes.items()}
        return put(params, index, params[index]._replace(**fields))

    return change


def flip_a_fixed_bit(template):
    return template[:55] + bytes([template[55] ^ 1]) + template[56:]


def halve_a_field(fields):
    (offset, size, register), *rest = fields
    return ((offset, size // 2, register), *rest)


INLINE, ENCODED = "tma-False-free", "tma-True-free"
CORRUPTIONS = {
    "operation": ("pair", lambda p: with_instruction(p, "mul", lambda i: ("add", *i[1:]))),
    "width": ("pair", lambda p: with_instruction(p, "mul", lambda i: ("mul", "i16", *i[2:]))),
    "constant": ("pair", lambda p: with_constant(p, 7, 6)),
    "threshold": ("pair", lambda p: with_constant(p, 1000, 1001)),
    "branch": ("pair", lambda p: with_instruction(p, "branch", lambda i: (*i[:3], i[4], i[3]))),
    "lost branch": ("pair", lambda p: with_instruction(p, "branch", lambda i: ("jump", "", i[4]))),
    "grid": ("pair", lambda p: with_site(p, 0, grid=lambda grid: grid[::-1])),
    "shared memory": ("pair", lambda p: with_site(p, 0, shared_bytes=lambda _: p.sites[0].grid[1])),
    "kernel": ("pair", lambda p: with_site(p, 1, function=lambda _: 0)),
    "field": ("pair", lambda p: with_site(p, 0, params=with_param(0, fields=halve_a_field))),
    "pdl": ("pair", lambda p: with_site(p, 1, attributes=without(PDL))),
    "cluster": ("pair", lambda p: with_site(p, 1, attributes=without(CLUSTER))),
    "template": (
        INLINE,
        lambda p: with_site(p, 0, params=with_param(0, template=flip_a_fixed_bit)),
    ),
    "map extents": (ENCODED, lambda p: with_map(p, dims=lambda m: m.dims[::-1])),
    "map stride": (ENCODED, lambda p: with_map(p, strides=lambda m: m.dims[:1])),
    "map swizzle": (ENCODED, lambda p: with_map(p, swizzle=lambda m: m.element_strides[0])),
}


@pytest.mark.parametrize("name", sorted({name for name, _ in CORRUPTIONS.values()}))
def test_an_intact_plan_passes(name):
    _, compiled, plan, _ = built(name)
    assert check_plan(compiled.host, plan.signature, plan.host, plan.functions) == plan.coverage


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupted_plan_is_caught(corruption):
    name, corrupt = CORRUPTIONS[corruption]
    _, compiled, plan, _ = built(name)
    with pytest.raises(PlanMismatch, match="disagrees with the compiler's host function"):
        check_plan(compiled.host, plan.signature, corrupt(plan.host), plan.functions)


def test_branches_are_counted():
    coverage = built("pair").plan.coverage
    assert (coverage.branches, coverage.reached) == (2, 2)
    assert coverage.samples >= 32


@pytest.mark.parametrize(
    ("change", "sizes"),
    [(with_param(1, template=lambda old: old * 2), r"\[8, 8\]"), (lambda old: old[:1], r"\[8\]")],
)
def test_parameter_sizes_must_be_the_cubins(change, sizes):
    job, compiled, plan, _ = built("pair")
    kernels = [function.name for function in plan.functions]
    program = with_site(plan.host, 0, params=change)
    with pytest.raises(VariantError, match=rf"of {sizes} bytes .* the cubin takes \[8, 4\]"):
        describe_functions(job, program, kernels, compiled.cubin, Ptx(compiled.ptx), {})


def plan_chain(waiver):
    """Of its five kernels, all launched with PDL from one cubin, only the first waits."""
    job, compiled, _, _ = built("chain")
    return make_plan(replace(job, recipe=replace(job.recipe, pdl_without_wait=waiver)), compiled)


@pytest.mark.parametrize(
    ("waiver", "refused"),
    [
        (False, "copy"),
        (("copy_2",), "copy"),
        (("cop",), "copy"),
        (("copy",), "copy_2"),
        (("copy", "copy_2"), "Stage.kernel"),
        (("copy", "copy_2", "Other.kernel"), "Stage.kernel"),
        (("copy", "copy_2", "kernel"), "renamed"),
    ],
)
def test_each_kernel_with_pdl_needs_a_wait_or_its_own_waiver(waiver, refused):
    with pytest.raises(VariantError) as caught:
        plan_chain(waiver)
    assert str(caught.value).startswith(f"the kernel {refused} is launched with PDL but has no")
    assert f"`pdl_without_wait: [{{text: {refused}}}]`" in str(caught.value)


@pytest.mark.parametrize("waiver", [True, ("copy", "copy_2", "Stage.kernel", "renamed")])
def test_a_waived_kernel_keeps_pdl(waiver):
    plan = plan_chain(waiver)
    assert [launch.pdl for launch in run(plan.host, [4096], plan.functions)] == [True] * 5


def test_a_wait_counts_in_a_called_function_but_not_in_a_comment():
    ptx = Ptx(
        ".func helper() { griddepcontrol.wait; }\n"
        ".visible .entry caller() { call.uni helper, (); }\n"
        ".visible .entry talker() { // griddepcontrol.wait\n}"
    )
    assert (ptx.waits("caller"), ptx.waits("talker")) == (True, False)


def test_pdl_needs_sm_90_even_with_a_waiver():
    error = outcomes("tests/kernels/guests/ampere.yaml")["too_new"].error
    assert "launched with PDL, which needs sm_90 or later; the target is sm_80" in error


def test_more_shared_memory_than_the_target_has_fails_the_build():
    job, compiled, plan, _ = built("pair")
    program = with_constant(plan.host, 0, 200_000)
    kernels = [function.name for function in plan.functions]
    job = replace(job, target=find_target("sm_120a"))
    with pytest.raises(VariantError, match="needs 200000 bytes of shared memory, and sm_120a has"):
        describe_functions(job, program, kernels, compiled.cubin, Ptx(compiled.ptx), {})


def call_tma(name, address=4096, **dims):
    plan = built(name).plan
    values = {"out.address": 64, "src.address": address, "m": 40, **dims}
    return run(plan.host, [values[name] for name in plan.signature.variables], plan.functions)


@pytest.mark.parametrize("encoded", [False, True])
class TestStridesThatTmaWouldTruncate:
    @pytest.mark.parametrize("rows", ["fixed", "offset"])
    def test_a_fixed_one_fails_the_build(self, encoded, rows):
        assert "src goes to TMA with a stride of 72 bytes" in built(f"tma-{encoded}-{rows}").error

    def test_a_free_one_is_refused_on_the_call(self, encoded):
        assert len(call_tma(f"tma-{encoded}-free", n=18, pitch=20)) == 1
        with pytest.raises(Refusal, match="multiples of 16 bytes, and one is 12 bytes over"):
            call_tma(f"tma-{encoded}-free", n=18, pitch=19)

    def test_a_compact_one_is_refused_on_the_call(self, encoded):
        assert len(call_tma(f"tma-{encoded}-compact", n=20)) == 1
        with pytest.raises(Refusal, match="one is 8 bytes over"):
            call_tma(f"tma-{encoded}-compact", n=18)


def test_an_address_that_an_inline_descriptor_would_truncate_is_refused():
    assert len(call_tma("tma-False-unaligned", 4096, n=20)) == 1
    with pytest.raises(Refusal, match="one is 4 bytes over"):
        call_tma("tma-False-unaligned", 4100, n=20)
