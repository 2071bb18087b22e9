"""A format can gain keys, and a message be reworded, while digests and tuning tables stay valid."""

import json
import shutil
from dataclasses import replace
from typing import NamedTuple

import pytest

import runtime
from builder._bundle.contents import read_contents
from runtime._formats import schema
from runtime._formats.hashing import hash_of_behaviour, hash_of_files
from runtime._formats.plan import Coverage
from runtime._formats.tuning_table import Winner, encode_table, load_table
from tests.support.arrays import raw
from tests.support.commands import ROOT, run_builder, run_python, run_runtime
from tests.support.crafted import write_bundle
from tests.support.projects import Project, spec
from tests.support.stored import stored_variants

GPU = runtime.Device("sm_90", name="A")


class Rule(NamedTuple):
    name: str
    in_place: tuple[str, ...] = ()


def test_an_added_key_leaves_the_bytes_of_what_does_not_use_it():
    names = schema.list_of(schema.text, 8)
    read = schema.record(Rule, name=schema.text, in_place=schema.Added(names))
    for text, rule in (
        (b'{"name":"x"}', Rule("x")),
        (b'{"name":"x","in_place":["y"]}', Rule("x", ("y",))),
    ):
        assert read(json.loads(text)) == rule and schema.to_json(rule) == text
    for data in ({"in_place": []}, {"name": "x", "unknown": 1}, {"name": "x", "in_place": 1}):
        with pytest.raises(schema.Malformed):
            read(data)


def test_joined_wheels_keep_their_digest_in_a_release_with_a_newer_format(probe_bundle, tmp_path):
    for target in ("sm_90a", "sm_100a"):
        run_builder("pack", probe_bundle, "--format=wheel", "--target", target, "--out", tmp_path)
    for wheel in tmp_path.glob("*.whl"):
        shutil.unpack_archive(wheel, tmp_path, "zip")
    store = shutil.copytree(ROOT / "runtime", tmp_path / "runtime") / "_formats/store.py"
    assert "\nFORMAT = 2 " in store.read_text()
    store.write_text(store.read_text().replace("\nFORMAT = 2 ", "\nFORMAT = 3 "))
    script = "import runtime; print(runtime.load_package('cubinet_bundle').digest)"
    assert (
        run_python("-c", script, cwd=tmp_path).stdout.strip() == runtime.load(probe_bundle).digest
    )


def test_the_hash_covers_behaviour_and_no_wording(probe_bundle):
    (variant,) = stored_variants(runtime.load(probe_bundle)["asserting"])
    plan, host, cubin = variant.plan, variant.plan.host, variant.read_cubin()
    assert host.messages
    reworded = plan._replace(
        signature=plan.signature._replace(when="in other words"),
        host=host._replace(
            messages=tuple(m._replace(text="no", subject="x") for m in host.messages)
        ),
        coverage=Coverage(1, 2, 3),
    )
    assert hash_of_behaviour(reworded, cubin) == variant.hash
    (tensor, *others), (function, *more) = plan.signature.tensors, plan.functions
    changed = [
        plan._replace(
            signature=plan.signature._replace(tensors=(tensor._replace(align=512), *others))
        ),
        plan._replace(guard=plan.guard._replace(code=(("jump", "", 1), *plan.guard.code))),
        plan._replace(host=host._replace(constants=tuple(n + 1 for n in host.constants))),
        plan._replace(functions=(function._replace(carveout=7), *more)),
    ]
    other_code = stored_variants(runtime.load(probe_bundle)["control"])[0].read_cubin()
    hashes = {hash_of_behaviour(each, cubin) for each in changed}
    assert len({variant.hash, hash_of_behaviour(plan, other_code), *hashes}) == 6


def tunable(when):
    return (
        spec(more=f"when: {when}\n")
        .replace("matrix:", "tune:")
        .replace("args:", "dims: {n: {}}\nargs:")
        .replace("[1]}", "[n]}")
    )


def table_for(folder, name_of, bundle):
    """The second variant wins, which it would not with no table."""
    first, second = (name_of(v) for v in stored_variants(runtime.load(bundle)["fill"]))
    winner = Winner("fill", GPU.name, second, {"out.shape[0]": 1}, {first: 2.0, second: 1.0})
    (folder / "table.json").write_bytes(encode_table([winner]))
    return folder / "table.json"


def chosen(bundle, **options):
    return runtime.load(bundle, **options)["fill"].explain(raw("i32", 1), device=GPU).variant


@pytest.mark.filterwarnings("error")
def test_a_table_outlives_a_reworded_refusal(tmp_path):
    project = Project(tmp_path, {"a.yaml": tunable("n < 99")})
    project.run()
    table = table_for(tmp_path, lambda variant: variant.hash, project.out)
    project.write({"a.yaml": tunable("(n) < (99)")})
    project.run("--out", tmp_path / "reworded")
    plans = [{p.name for p in out.glob("plans/*")} for out in (project.out, tmp_path / "reworded")]
    assert not plans[0] & plans[1]
    assert chosen(tmp_path / "reworded").params == {"value": 1}
    assert chosen(tmp_path / "reworded", tuning=table).params == {"value": 2}


@pytest.mark.filterwarnings("error")
def test_a_table_of_format_1_serves_a_rebuild_of_its_variants(tmp_path):
    project = Project(tmp_path, {"a.yaml": tunable("n < 99")})
    project.run()
    (part,) = read_contents(project.out).parts
    entries = tuple(entry._replace(hash=None) for entry in part.entries)
    old = write_bundle(tmp_path / "old", replace(part, entries=entries, format=1))
    table = table_for(tmp_path, lambda variant: variant.hash, old)
    assert load_table(table).entries[0].variant == hash_of_files(entries[1]) != part.entries[1].hash
    assert chosen(project.out, tuning=table).params == {"value": 2}

    run_builder("tuning", old, table)
    project.run("--only", "fill", "--out", old)
    run_builder("tuning", project.out, table)
    assert runtime.load(old).digest == runtime.load(project.out).digest
    assert chosen(old).params == {"value": 2}


def test_verify_finds_a_hash_that_is_not_its_variants(probe_bundle, tmp_path):
    part = read_contents(probe_bundle).parts[0]
    entries = tuple(entry._replace(hash="0" * 32) for entry in part.entries)
    bundle = write_bundle(tmp_path, replace(part, entries=entries))
    assert (
        f"expected the hash {part.entries[0].hash}"
        in run_runtime("verify", bundle, status=1).stderr
    )
