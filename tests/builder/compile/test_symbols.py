"""A kernel's symbol names its variant, and is no part of the variant's hash."""

import runtime
from runtime._formats.hashing import code_hash
from runtime._kernel import dispatcher_of
from tests.support.projects import Project, spec


def test_symbols_tell_variants_apart_and_change_no_hash(tmp_path):
    targets, more = "[sm_90a, sm_100f]", "tune: {way: ['a b', 'a-b']}\n"
    names = {"fill": "fill_", "2-größen": "_2_gr__en_"}
    files = {f"{n}.yaml": spec(name, targets=targets, more=more) for n, name in enumerate(names)}
    project = Project(tmp_path, files)
    project.run()
    bundle = runtime.load(project.out)
    variants = [variant for name in names for variant in dispatcher_of(bundle[name]).variants()]
    symbols = [variant.plan.functions[0].name for variant in variants]
    assert len(set(symbols)) == len({variant.entry.cubin for variant in variants}) == 16
    for variant, symbol in zip(variants, symbols, strict=True):
        axes = f"value_{variant.entry.params['value']}_way_a_b_"
        assert symbol.startswith(names[variant.family.name] + axes)
        assert symbol.endswith("_cutlass_put_0") and symbol.encode() in variant.read_cubin()
    assert len({variant.hash for variant in variants}) == 4  # two values, on two targets
    assert len({code_hash(variant.read_cubin()) for variant in variants}) == 4
