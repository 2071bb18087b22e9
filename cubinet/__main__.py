"""The `cubinet` command, which has the builder's commands and the runtime's."""

import importlib
import importlib.util
import sys

from ._aliases import RUNTIME, own_spec


def _claim(package: str) -> None:
    """Gives Cubinet's package its own name in this process, which the builder's imports need."""
    spec = own_spec(package, package)
    assert spec.loader
    sys.modules[package] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def main() -> int:
    if sys.argv[1:2] == ["tune"]:  # Its --inputs may import an application's own packages.
        packages = [RUNTIME]
    else:
        _claim("runtime")
        _claim("builder")
        packages = ["builder", "runtime"]
    groups = [importlib.import_module(f"{name}._commands").COMMANDS for name in packages]
    runtime, console = (importlib.import_module(packages[-1] + end) for end in ("", "._console"))
    return int(console.run_command("cubinet", runtime.__version__, groups, sys.argv[1:]))


if __name__ == "__main__":
    sys.exit(main())
