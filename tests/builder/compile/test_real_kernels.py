"""What the builder makes of assumed clusters, a workspace under PDL, im2col atoms and Triton."""

import pytest

import runtime
from builder._errors import SpecError
from runtime._formats.signature import Fact
from tests.support.arrays import raw
from tests.support.commands import ROOT
from tests.support.projects import Project, expand_text, spec

PROBES = ROOT / "tests/kernels/probes"
TRITON = """
    import triton

    @triton.jit
    def fill(out):
        pass

    def make():
        return fill
"""
IM2COL_ATOM = """
    from cutlass import cute
    from cutlass.cute.nvgpu import cpasync

    @cute.kernel
    def prefetch(atom: cute.CopyAtom):
        cpasync.prefetch_descriptor(atom)

    @cute.jit
    def entry(image, stream):
        whn_c = cute.make_tensor(image.iterator, cute.select(image.layout, [2, 1, 0, 3]))
        rows = cute.make_layout((64, 32), stride=(32, 1))
        tile = cute.make_composed_layout(cute.make_swizzle(2, 4, 3), 0, rows)
        window = (-1, -1), (-1, -1), (1, 1), (1, 1), (1, 1), (0, 0), (1, 1)
        load = cpasync.CopyBulkTensorIm2ColG2SOp()
        view = cute.group_modes(whn_c, 0, 3)
        atom = cpasync.make_im2col_tma_atom(load, view, tile, (64, 32), *window)[0]
        prefetch(atom).launch(grid=1, block=1, stream=stream)
"""


def assuming(counts, value="value"):
    return spec(more=f"device: {{active_clusters: {counts}}}").replace(
        "const: value", f"const: {value}"
    )


def test_each_variant_assumes_only_its_own_counts(tmp_path):
    counts = "{1: 132 if value == 1 else null, 2: 66 if value == 2 else null}"
    jobs = expand_text(tmp_path, assuming(counts, "active_clusters(value)")).jobs
    assert [job.active_clusters for job in jobs] == [{1: 132}, {2: 66}]
    assert [job.recipe.bindings[1].value for job in jobs] == [132, 66]
    assert [job.recipe.signature.facts for job in jobs] == [
        (Fact("active_clusters", size),) for size in (1, 2)
    ]


def test_a_count_that_only_the_kernel_asks_for_is_each_variants_own(tmp_path):
    first, second = expand_text(tmp_path, assuming("{2: 64 + value}", 0)).jobs
    assert "= 65," in first.recipe.guard[0].text and "= 66," in second.recipe.guard[0].text


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (assuming(66), "a count for each cluster size"),
        (assuming("{17: 7}"), "a cluster size from 1 to 16"),
        (assuming("{2: 0}"), "an integer from 1 to"),
        (assuming("{2: active_clusters(1)}"), "defined by itself"),
        (assuming("{2: 66}", "active_clusters(4)"), "`device: {active_clusters: {4: N}}`"),
    ],
)
def test_a_bad_assumption_is_explained(tmp_path, text, problem):
    with pytest.raises(SpecError) as caught:
        expand_text(tmp_path, text)
    assert problem in str(caught.value)


def test_a_launch_with_a_workspace_loses_pdl_and_is_cached(tmp_path):
    source = (PROBES / "real_kernels.py").read_text()
    with_pdl = source.replace("block=(32, 1, 1),", "block=(32, 1, 1), use_pdl=True,")
    assert with_pdl != source
    document = (PROBES / "real_kernels.yaml").read_text().split("---\n")[2]
    files = {"real_kernels.py": with_pdl, "a.yaml": document + "pdl_without_wait: true"}
    project = Project(tmp_path, files)
    assert len(project.build()) == 1 and project.build() == {}
    why = runtime.load(project.out)["two_workspaces"].explain(raw("i64", 2), 0.0, device="sm_90")
    assert [launch.pdl for launch in why.launches] == [False, False]


def test_traced_as_needs_a_number_type_of_the_same_width(tmp_path):
    def traced_as(value, name="fill"):
        return spec(name, 1).replace("shape:", f"traced_as: {value}, shape:")

    with pytest.raises(SpecError, match=r"as in \{import: cutlass:TFloat32\}, got the dtype f32"):
        expand_text(tmp_path, traced_as("f32"))
    texts = {f"{x}.yaml": traced_as(f"{{import: 'cutlass:{x}'}}", x) for x in ("Int8", "Pointer")}
    errors = Project(tmp_path / "project", texts).run(status=1).stderr
    assert "32 bits of i32, but cutlass:Int8 has 8." in errors
    assert "cutlass:Pointer is no number type." in errors


def test_an_im2col_atom_is_built_inline(tmp_path):
    text = """
        name: k
        entry: k.py:entry
        targets: sm_90a
        dims: {b: {}, h: {}, w: {}}
        args: {image: {input: f16, shape: [b, h, w, 64]}, stream: stream}
    """
    project = Project(tmp_path, {"k.py": IM2COL_ATOM, "k.yaml": text})
    project.run()
    image = raw("f16", 2, 9, 7, 64)
    (launch,) = runtime.load(project.out)["k"].explain(image, device="sm_90").launches
    assert launch.params[0][:8] == image.address.to_bytes(8, "little") and not launch.tensor_maps


@pytest.mark.parametrize(
    ("entry", "more"), [("fill", ""), ("fill", "init: {}"), ("make", "init: {}")]
)
def test_a_triton_kernel_is_told_that_it_is_not_supported(tmp_path, entry, more):
    pytest.importorskip("triton")
    project = Project(
        tmp_path, {"t.py": TRITON, "a.yaml": spec(values=1, entry=f"t.py:{entry}", more=more)}
    )
    assert (
        f"t.py:{entry} is a Triton kernel, and Triton is not supported"
        in project.run(status=1).stderr
    )
