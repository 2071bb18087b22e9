"""Damaged and hostile bundles end in runtime.Error: no crash, hang or large allocation."""

import contextlib
import copy
import json
import os
import random
import resource
import shutil

import pytest

import runtime
from runtime._formats.plan import Program
from runtime._formats.store import FORMAT, Manifest, content_hash, encode_manifest, file_name
from tests.support.arrays import raw
from tests.support.crafted import STOP, Crafter, relabelled, signature, site, write_bundle

CALLS = {
    "control": (raw("i32", 4), 103),
    "encoded_tma": (raw("f32", 50, 20), raw("f32", 8, 16)),
    "echo_device": (raw("i64", 3), raw("f32", 4)),
    "geometry": (raw("i32", 5), 4, 2, 64, 2, 100),
    "floats": (raw("f32", 4), 2.0, 3),
}
DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path: path.write_bytes(b""),
    "bit flipped": lambda path: flip(path, path.stat().st_size // 2),
    "swapped": lambda path: path.write_bytes(b"{}" if path.suffix == ".json" else b"\x7fELF"),
    "deleted": os.unlink,
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "huge": lambda path: os.truncate(path, 1 << 40),
}


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


class Editable:
    """One kernel's files as data. `write` gives them valid hashes again."""

    def __init__(self, folder, kernel):
        def read(*place):
            return (folder / file_name(*place)).read_bytes()

        digest = json.loads((folder / "manifest.json").read_text())["kernels"][kernel]["sm_90a"]
        index = json.loads(read("index", digest))
        entry = index["root"]["entries"][0]
        self.cubin = read("cubins", entry["cubin"])
        self.names = entry["plan"], entry["cubin"], digest
        self.data = {"plan": json.loads(read("plans", entry["plan"])), "index": index}
        self.data["kernels"] = {kernel: {"sm_90a": digest}}

    def write(self, folder, data=None):
        data = data or self.data

        def store(kind, content):
            path = folder / file_name(kind, content_hash(content))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            return content_hash(content)

        plan, cubin = store("plans", json.dumps(data["plan"]).encode()), store("cubins", self.cubin)
        index = json.dumps(data["index"]).replace(self.names[0], plan).replace(self.names[1], cubin)
        kernels = json.dumps(data["kernels"]).replace(self.names[2], store("index", index.encode()))
        (folder / "manifest.json").write_bytes(
            encode_manifest(Manifest(FORMAT, json.loads(kernels), None, {}))
        )
        return folder


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["manifest.json", "index/*", "plans/*", "cubins/*"])
def test_a_damaged_file_is_refused_before_anything_is_loaded(
    probe_bundle, driver, tmp_path, pattern, damage
):
    (path,) = Editable(probe_bundle, "control").write(tmp_path).glob(pattern)
    DAMAGE[damage](path)
    with pytest.raises(runtime.BundleError, match=path.name):
        runtime.load(tmp_path).preload()
    assert driver.calls() == []
    with pytest.raises(runtime.BundleError, match=path.name):
        runtime.load(tmp_path)["control"](*CALLS["control"], stream=0)
    assert "cuModuleLoadData" not in driver.names()
    runtime.load(probe_bundle)["control"](*CALLS["control"], stream=0)
    assert "cuModuleLoadData" in driver.names()


def test_every_bit_of_the_manifest_counts(probe_bundle, tmp_path):
    manifest = shutil.copy(probe_bundle / "manifest.json", tmp_path / "manifest.json")
    for position in range(0, manifest.stat().st_size, 7):
        flip(manifest, position)
        with pytest.raises(runtime.BundleError):
            runtime.load(tmp_path)
        flip(manifest, position)


def test_a_newer_format_says_so(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": FORMAT + 1, "something": "new"}))
    with pytest.raises(runtime.BundleError, match=rf"format {FORMAT + 1}, which is newer.*Upgrade"):
        runtime.load(tmp_path)


@pytest.mark.parametrize("name", ["../../etc/passwd", "/etc/passwd", "../" + "0" * 61])
def test_a_bundle_cannot_name_a_file_outside_itself(probe_bundle, tmp_path, name):
    for key in ("plan", "cubin", None):
        bundle = Editable(probe_bundle, "control")
        if key:
            bundle.data["index"]["root"]["entries"][0][key] = name
        else:
            bundle.data["kernels"]["control"]["sm_90a"] = name
        with pytest.raises(runtime.BundleError, match="expected a SHA-256 hash"):
            runtime.load(bundle.write(tmp_path)).preload()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda image: b".version 8.0\n.target sm_90\n" * 9, "expected a cubin"),
        (lambda image: image[:-100], "a whole ELF file"),
        (lambda image: relabelled(image, 80), "code for sm_90a, found 'sm_80'"),
    ],
)
def test_only_a_whole_cubin_for_the_target_reaches_the_driver(
    probe_bundle, driver, tmp_path, change, words
):
    bundle = Editable(probe_bundle, "control")
    bundle.cubin = change(bundle.cubin)
    with pytest.raises(runtime.BundleError, match=words):
        runtime.load(bundle.write(tmp_path)).preload()
    assert driver.calls() == []


def test_a_plan_that_disagrees_with_its_cubin_is_refused_at_load(probe_bundle, driver, tmp_path):
    bundle = Editable(probe_bundle, "floats")
    bundle.data["plan"]["functions"][0]["param_sizes"].pop()
    bundle.data["plan"]["host"]["sites"][0]["params"].pop()
    with pytest.raises(runtime.BundleError, match="but the cubin takes"):
        runtime.load(bundle.write(tmp_path)).preload()


def test_pages_that_repeat_cannot_multiply(probe_bundle, tmp_path):
    bundle = Editable(probe_bundle, "control")
    page = {"branches": [], "entries": []}
    (tmp_path / "index").mkdir()
    for _ in range(8):
        content = json.dumps(page).encode()
        (tmp_path / file_name("index", content_hash(content))).write_bytes(content)
        page["branches"] = [{"page": content_hash(content), "box": {}, "axes": {}}] * 16
    bundle.data["index"]["root"] = page
    with pytest.raises(runtime.BundleError, match="distinct pages"):
        runtime.load(bundle.write(tmp_path)).preload()


@pytest.mark.parametrize(
    ("body", "words"), [((), "more than 262144 steps"), ((("launch", "", 0),), "4096 launches")]
)
def test_an_endless_plan_refuses_the_call(probe_bundle, driver, evaluator, tmp_path, body, words):
    crafter = Crafter(probe_bundle)
    program = Program(1, (1,), (*body, ("jump", "", 0), STOP), (), (site(0, 0),), ())
    folder = write_bundle(tmp_path, crafter.part([crafter.plan(signature(), program)]))
    bundle = runtime.load(folder, evaluator=evaluator)
    bundle.preload()
    with pytest.raises(runtime.CallError, match=words):
        bundle["k"](stream=0)
    assert driver.launches() == []


ODD_VALUES = [None, True, -1, 0, 1, 2, 3, 5, 8, 17, 64, 255, 16383, 65535, 2**31, 2**63 - 1, 2**64]
ODD_VALUES += [-(2**63), 1.5, 1e308, "", "m", "x", "i64", "f32", "jump", "\ud800", "inf", [], {}]
ODD_VALUES += [[0, 0], [[]], "0" * 64, "a" * 70000, "active_clusters", "out.shape[7]"]


def places(data):
    keys = data.keys() if isinstance(data, dict) else range(len(data))
    for key in keys:
        yield data, key
        if isinstance(data[key], (dict, list)):
            yield from places(data[key])


def mutate(data, pick):
    everywhere = [place for place in places(data) if place[0] is not data]
    holder, key = pick.choice(everywhere)
    other, other_key = pick.choice(everywhere)
    choice, old = pick.randrange(6), holder[key]
    if choice == 0:
        del holder[key]
    elif choice == 1 and isinstance(holder, list):
        holder.append(copy.deepcopy(old))
    elif choice == 1:
        holder[str(pick.choice(ODD_VALUES))] = holder.pop(key)
    elif choice == 2:
        holder[key] = copy.deepcopy(other[other_key])
    elif choice < 5 and type(old) is int:
        holder[key] = old + pick.choice((-2, -1, 1, 2, 16))
    else:
        holder[key] = copy.deepcopy(pick.choice(ODD_VALUES))


@pytest.mark.parametrize("kernel", CALLS)
def test_fuzzed_files_with_valid_hashes(probe_bundle, driver, tmp_path, kernel):
    bundle, pick, survivors = Editable(probe_bundle, kernel), random.Random(kernel), 0
    runs = int(os.environ.get("CUBINET_FUZZ_RUNS", 300))
    uses = (
        lambda b: [b[name].variants for name in b],
        lambda b: b[kernel].explain(*CALLS[kernel], device=runtime.Device("9.0", sm_count=9)),
        lambda b: b[kernel].supports(*CALLS[kernel]),
        lambda b: b.preload(),
        *[lambda b: b[kernel](*CALLS[kernel], stream=0)] * 2,
    )
    for run in range(runs):
        data = copy.deepcopy(bundle.data)
        for _ in range(pick.choice((1, 1, 2))):
            mutate(data, pick)
        opened = runtime.load(bundle.write(tmp_path, data))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for use in uses:
            with contextlib.suppress(runtime.Error):
                use(opened)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100 << 10, run
        survivors += bool(driver.launches())
    assert runs // 20 < survivors < runs
