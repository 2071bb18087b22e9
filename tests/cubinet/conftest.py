import pytest

from tests.support.commands import write_files


@pytest.fixture(params=["module", "package"])
def application(request, tmp_path):
    """A folder with a top-level `runtime` and `builder` of its own."""
    ending = ".py" if request.param == "module" else "/__init__.py"
    files = {f"runtime{ending}": "MINE = 10\n", f"builder{ending}": "MINE = 20\n"}
    return write_files(tmp_path / "application", files)
