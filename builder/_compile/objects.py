"""Imports what a spec names, and turns its values into the Python objects they stand for."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import cutlass

from runtime._errors import did_you_mean
from runtime._formats.dtypes import DType

from .._errors import VariantError
from .._spec.values import Invocation, Reference

_DSL_TYPES = {
    "bool": "Boolean",
    "bf16": "BFloat16",
    "f8e4m3": "Float8E4M3FN",
    "f8e5m2": "Float8E5M2",
    "f8e8m0": "Float8E8M0FNU",
    "f4e2m1": "Float4E2M1FN",
    "f6e2m3": "Float6E2M3FN",
    "f6e3m2": "Float6E3M2FN",
}
_DSL_FAMILIES = {"i": "Int", "u": "Uint", "f": "Float"}


def dsl_type(dtype: str) -> Any:
    return getattr(cutlass, _DSL_TYPES.get(dtype) or _DSL_FAMILIES[dtype[0]] + dtype[1:])


def _import_file(path: Path) -> ModuleType:
    """Under the name that its neighbours would import it by, so that it runs only once."""
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.insert(1, str(root))
    name = ".".join(parts)
    if all(part.isidentifier() for part in parts):
        try:
            found = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            found = None
        if found and found.origin and os.path.isfile(found.origin) and path.samefile(found.origin):
            return importlib.import_module(name)
    # Its name is no identifier, or belongs to a module that is already imported.
    name = "_spec_" + "".join(c if c.isalnum() else "_" for c in name)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def import_module_of(reference: Reference, folder: Path) -> ModuleType:
    if reference.module.endswith(".py"):
        return _import_file(Path(os.path.normpath(folder / reference.module)))
    try:
        return importlib.import_module(reference.module)
    except ModuleNotFoundError as error:
        if not f"{reference.module}.".startswith(f"{error.name}."):
            raise
        raise VariantError(
            f"{reference}: there is no module {error.name} beside the spec, on PYTHONPATH or among "
            "the installed packages. Install it, or list its folder under `import_roots`; for one "
            "in the current folder, set PYTHONPATH=."
        ) from None


def find_object(reference: Reference, folder: Path) -> Any:
    found: Any = import_module_of(reference, folder)
    for name in reference.name.split("."):
        if not hasattr(found, name):
            names = [other for other in dir(found) if not other.startswith("__")]
            raise VariantError(f"{reference}: there is no '{name}'.{did_you_mean(name, names)}")
        found = getattr(found, name)
    return found


def realise(value: Any, folder: Path) -> Any:
    if isinstance(value, DType):
        return dsl_type(value.name)
    if isinstance(value, Reference):
        return find_object(value, folder)
    if isinstance(value, Invocation):
        function = find_object(value.function, folder)
        return function(*realise(value.args, folder), **realise(value.kwargs, folder))
    if isinstance(value, dict):
        return {key: realise(item, folder) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return type(value)(realise(item, folder) for item in value)
    return value
