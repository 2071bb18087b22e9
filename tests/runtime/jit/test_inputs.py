"""A record changes whenever the observed code would give another value, and only then."""

import json
import os
import subprocess
import sys

import pytest

from runtime._jit.inputs import Record
from tests.support.commands import ROOT, run_python

START = """
import json, os, sys
from runtime._jit.hashes import Hashes
from runtime._jit.places import Places
places = Places(sys.argv[1], sys.path[1:], [sys.argv[2]])
"""
OBSERVE = """
from runtime._jit.interception import Interception
from runtime._jit.observer import Observer
observer = Observer(places, Hashes())
sys.path[0] = sys.argv[1]
with Interception(observer).listening():
    import k
print(json.dumps([repr(k.VALUE), observer.record(), observer.edited]))
"""
CHECK = """
from runtime._jit.inputs import Record, Surroundings, subject
changes = Surroundings(places, Hashes(), os.environ).changes(Record(*json.load(sys.stdin)))
assert not {"builder", "cutlass"} & sys.modules.keys()
print(json.dumps(list(map(subject, changes))))
"""
ZIP = "echo VALUE={0} > m.py; $PY -m zipfile -c {1} m.py; rm m.py"
OPTIONAL = "try:\n    from {} import VALUE\nexcept ImportError:\n    VALUE = 0"
METADATA = "mkdir $S/d-{0}.dist-info; echo 'Version: {0}' > $S/d-{0}.dist-info/METADATA"
LIBRARY = "echo 'int f(void) {{ return {}; }}' | cc -shared -fPIC -xc - -o spec/f.so"
# name: (the module, the shell's set-up, the shell's change)
CASES = {
    "exists": ("VALUE = (HERE / 'a').exists()", "", "touch spec/a"),
    "is a folder": ("VALUE = (HERE / 'a').is_dir()", "touch spec/a", "rm spec/a; mkdir spec/a"),
    "size": ("VALUE = (UP / 'a').stat().st_size", "echo > a", "echo 12 > a"),
    "size by index": ("VALUE = os.stat(UP / 'a')[6]", "echo > a", "echo 12 > a"),
    "mtime": ("VALUE = os.path.getmtime(UP / 'a')", "touch a", "touch -d 2001-01-01 a"),
    "fstat": (
        "VALUE = os.fstat(os.open(UP / 'a', 0)).st_mtime",
        "touch a",
        "touch -d 2001-01-01 a",
    ),
    "access": ("VALUE = os.access(UP / 'a', os.X_OK)", "touch a", "chmod +x a"),
    "an entry's size": (
        "VALUE = [e.stat().st_size for e in os.scandir(UP / 'd')]",
        "mkdir d; touch d/a",
        "echo 1 > d/a",
    ),
    "walk": ("VALUE = len(list(HERE.rglob('*.j')))", "mkdir -p spec/a/b", "touch spec/a/b/c.j"),
    "dir_fd": (
        "VALUE = os.read(os.open('a', 0, dir_fd=os.open(UP / 'd', 0)), 9)",
        "mkdir d; echo 1 > d/a",
        "echo 2 > d/a",
    ),
    "readlink": ("VALUE = os.readlink(UP / 'l')", "ln -s a l", "ln -sfn b l"),
    "above a link": (
        "VALUE = (UP / 'l/../v').read_text()",
        "mkdir -p a/x b/x; echo 1 > a/v; echo 2 > b/v; ln -s a/x l",
        "ln -sfn b/x l",
    ),
    "above a missing folder": (
        "VALUE = os.path.exists(f'{HERE}/no/../v')",
        "touch spec/v",
        "mkdir spec/no",
    ),
    "its own link": (
        "(HERE / 'l').unlink(True)\n(HERE / 'l').symlink_to('v')\nVALUE = (HERE / 'l').read_text()",
        "echo 1 > spec/v",
        "echo 2 > spec/v",
    ),
    "its own link, renamed": (
        "os.symlink('d', HERE / 't')\nos.replace(HERE / 't', HERE / 'l')\n"
        "VALUE = (HERE / 'l/v').read_text()\nos.remove(HERE / 'l')",
        "mkdir spec/a spec/b; echo 1 > spec/a/v; echo 2 > spec/b/v; ln -s a spec/d",
        "ln -sfn b spec/d",
    ),
    "samefile": ("VALUE = (UP / 'l').samefile(UP / 'b')", "touch a b; ln -s a l", "ln -sfn b l"),
    "a hard link": ("VALUE = os.path.samefile(UP / 'a', UP / 'b')", "touch a b", "ln -f a b"),
    "linecache": (
        "import linecache\nVALUE = linecache.getline(str(UP / 'a'), 1)",
        "",
        "echo 1 > a",
    ),
    "data amid byte code": (
        "VALUE = (HERE / '__pycache__/v').read_text()",
        "mkdir spec/__pycache__; echo 1 > spec/__pycache__/v",
        "echo 2 > spec/__pycache__/v",
    ),
    "a copied tree": (
        "import shutil\nshutil.copytree(UP / 'd', UP / 'c', dirs_exist_ok=True)\n"
        "VALUE = (UP / 'c/v').read_text()",
        "mkdir c d; echo 1 > d/v; touch c/v",
        "echo 2 > d/v",
    ),
    "relative": ("VALUE = open('a').read()", "echo 1 > a", "echo 2 > a"),
    "pkgutil": (
        "import pkgutil\nVALUE = [m.name for m in pkgutil.iter_modules([str(UP / 'd')])]",
        "",
        "mkdir d; touch d/a.py",
    ),
    "metadata": (
        "from importlib.metadata import version\nVALUE = version('d')",
        METADATA.format(1),
        "rm -r $S/d-1.dist-info; " + METADATA.format(2),
    ),
    "a library's look": (
        "from lib import VALUE",
        "echo 'import os; VALUE = os.path.exists(__file__ + \"x\")' > $S/lib.py",
        "touch $S/lib.pyx",
    ),
    "a library's optional import": (
        "from lib import VALUE",
        f"echo '{OPTIONAL.format('m')}' > $S/lib.py",
        "echo VALUE=1 > $S/m.py",
    ),
    "stale byte code": (
        "from m import VALUE",
        "echo VALUE=1 > $S/m.py; touch -d 2001-01-01 $S/m.py; $PY -m compileall -q $S",
        "echo VALUE=2 > $S/m.py; touch -d 2001-01-01 $S/m.py",
    ),
    "shadowing": ("from m import VALUE", "echo VALUE=1 > $S/m.py", "echo VALUE=2 > first/m.py"),
    "shadowing Python": (OPTIONAL.format("colorsys"), "", "echo VALUE=2 > spec/colorsys.py"),
    "a namespace": (
        "from n.m import VALUE",
        "mkdir $S/n; echo VALUE=1 > $S/n/m.py",
        "mkdir first/n; echo VALUE=2 > first/n/m.py",
    ),
    "a zip": ("from m import VALUE", ZIP.format(1, "x.zip"), ZIP.format(2, "x.zip")),
    "a new zip": (OPTIONAL.format("m"), "", ZIP.format(2, "x.zip")),
    "an added folder": (
        "sys.path.append(str(UP / 'd'))\n" + OPTIONAL.format("m"),
        "",
        "mkdir d; echo VALUE=1 > d/m.py",
    ),
    "a generated module": (
        "(HERE / 'm.py').write_text('VALUE = 1')\nfrom m import VALUE",
        "",
        "mkdir spec/m; echo VALUE=2 > spec/m/__init__.py",
    ),
    "a copied file": (
        "import shutil\nshutil.copy(UP / 'a', HERE / 'm.py')\nfrom m import VALUE",
        "echo VALUE=1 > a; touch spec/m.py",
        "echo VALUE=2 > a",
    ),
    "pure native code": (
        "import ctypes\nVALUE = ctypes.CDLL(str(HERE / 'f.so')).f()",
        LIBRARY.format(1),
        LIBRARY.format(2),
    ),
}


class Scene:
    def __init__(self, root, code):
        self.root, self.variables = root, {}
        self.shell("mkdir -p spec first $S")
        head = "import os, pathlib, sys\nHERE = pathlib.Path(__file__).parent\nUP = HERE.parent\n"
        (root / "spec/k.py").write_text(head + code)

    def shell(self, script):
        env = os.environ | {"S": "venv/site-packages", "PY": sys.executable}
        subprocess.run(["sh", "-ec", script], cwd=self.root, env=env, check=True)

    def move(self, root):
        root.parent.mkdir(exist_ok=True)
        self.root = self.root.rename(root)

    def _run(self, script, cwd=None, **options):
        search = [ROOT, *(self.root / name for name in ("first", "x.zip", "venv/site-packages"))]
        env = {"PYTHONPATH": ":".join(map(str, search)), **self.variables}
        words = ("-Bc", START + script, self.root / "spec", ROOT / "runtime")
        return json.loads(run_python(*words, env=env, cwd=cwd or self.root, **options).stdout)

    def observe(self):
        value, record, self.edited = self._run(OBSERVE)
        self.record = Record(*record)
        return value

    def changes(self, cwd=None):
        return self._run(CHECK, cwd, input=json.dumps(self.record))


@pytest.mark.parametrize("name", CASES)
def test_a_record_survives_a_move_and_sees_the_change(tmp_path, scene_of, name):
    code, set_up, change = CASES[name]
    scene = scene_of(code)
    scene.shell(set_up)
    before = scene.observe()
    assert (scene.record.unfollowed, scene.record.unsettled) == ([], [])
    scene.move(tmp_path / "deeper/b")
    scene.shell("touch unrelated spec/unrelated.py $S/unrelated.py")
    if name == "walk":
        scene.shell("rm spec/unrelated.py")
    assert scene.changes() == []
    scene.shell(change)
    assert scene.changes() != []
    assert scene.observe() != before


@pytest.fixture
def scene_of(tmp_path):
    (tmp_path / "a").mkdir()
    return lambda code: Scene(tmp_path / "a", code)


def test_a_path_that_is_spelt_out_stays_behind_in_a_move(tmp_path, scene_of):
    scene = scene_of(f"VALUE = os.path.exists('{tmp_path}/flag')")
    scene.observe()
    scene.move(tmp_path / "deeper/b")
    assert scene.changes() == []
    (tmp_path / "flag").touch()
    assert scene.changes() == [f"{tmp_path}/flag"]


def test_variables_and_the_current_folder_count_only_if_they_are_read(tmp_path, scene_of):
    scene = scene_of("VALUE = os.getenv('READ'), os.getcwd()")
    scene.observe()
    scene.variables = {"UNREAD": "1"}
    assert scene.changes() == []
    scene.variables = {"READ": "1"}
    assert scene.changes(cwd=tmp_path) == ["the current folder", "$READ"]


def test_the_times_that_shutil_copies_do_not_count(scene_of):
    scene = scene_of("import shutil\nVALUE = shutil.copy2(UP / 'a', UP / 'b')")
    scene.shell("touch a b")
    scene.observe()
    scene.shell("touch -d 2001-01-01 a")
    assert (scene.record.unfollowed, scene.changes()) == ([], [])


def test_a_generated_module_is_no_input(scene_of):
    scene = scene_of(CASES["a generated module"][0])
    scene.observe()
    assert list(scene.record.files()) == ["./k.py"]
    scene.shell("rm spec/m.py")
    assert scene.changes() == []


@pytest.mark.parametrize("restored", [False, True])
def test_a_file_that_is_edited_after_it_was_opened_is_noticed(scene_of, restored):
    edit = "echo 2 > a" + "; echo 1 > a" * restored
    scene = scene_of(f"file = open(UP / 'a')\nos.system('sleep 0.05; {edit}')\nVALUE = file.read()")
    scene.shell("echo 1 > a")
    scene.observe()
    assert (scene.record.unsettled, bool(scene.edited)) == (["../a"], not restored)


@pytest.mark.parametrize(
    ("code", "deed"),
    [
        ("import subprocess; subprocess.run(['true'])", "starts a child process"),
        ("os.fork() or os._exit(0)", "starts a child process"),
        ("import socket; socket.socket(socket.AF_UNIX).bind('s')", "uses a socket"),
        ("import sqlite3; sqlite3.connect('a.db')", "opens an SQLite database"),
        ("import ctypes; ctypes.CDLL('libc.so.6')", "calls libc.so.6 through ctypes"),
        ("import ctypes; ctypes.pythonapi.fopen", "calls fopen through ctypes"),
        ("import ctypes; ctypes.CDLL('./f.so')", "loads f.so, native code that can read files"),
        ("os.listxattr(HERE)", "reads extended attributes"),
        ("open('/dev/urandom', 'rb').read(1)", "reads /dev/urandom"),
    ],
)
def test_what_cannot_be_followed_is_named(scene_of, code, deed):
    scene = scene_of(f"{code}\nVALUE = 1")
    source = '#include <stdio.h>\nvoid *f(void) { return fopen("a", "r"); }'
    scene.shell(f"echo '{source}' | cc -shared -fPIC -xc - -o f.so" * ("f.so" in code))
    scene.observe()
    assert scene.record.unfollowed == [deed]
