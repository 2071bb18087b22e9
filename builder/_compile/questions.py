"""Watches a trace, and works out what replay must ask to know that it would trace the same."""

import builtins
import contextlib
import dis
import importlib
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from runtime._jit.fingerprints import is_followed, is_foundation, label_of
from runtime._jit.frameworks import SETTINGS
from runtime._jit.patches import dsl_functions
from runtime._jit.references import (
    OWN_FOLDERS,
    codes_in,
    file_of,
    home_of,
    is_dsl,
    look_up,
    reference_to,
)
from runtime._jit.values import Undescribable

# With one of these, any text in the code may be the name of an attribute.
_BY_TEXT = {"vars", "__dict__", "attrgetter", "methodcaller"}


def _imported(name: str, importer: dict[str, Any]) -> list[str]:
    """The modules that an import inside a function can mean."""
    parts = str(importer.get("__package__") or "").split(".")
    starts = (".".join(parts[:count]) for count in range(len(parts) + 1))
    candidates = (*(f"{start}.{name}".strip(".") for start in starts), name.partition(".")[0])
    return [module for module in candidates if module in sys.modules and not is_dsl(module)]


def _is_table(name: str, value: Any) -> bool:
    """Such as the shared memory of each GPU. The DSL's other data is its own working state."""
    is_constant = name.isupper() and name[0] != "_" and type(value) is dict
    return is_constant and bool(value) and all(type(item) is int for item in value.values())


class TraceWatch:
    def __init__(self) -> None:
        self.names: set[str] = set()  # all that the traced code uses
        self._ran: dict[CodeType, dict[str, Any]] = {}  # with its globals
        self._imported: set[str] = set()  # by a call, and so in no code

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        ran, real = self._ran, (getattr, hasattr, importlib.import_module)

        def note_call(frame: FrameType, event: str, _: object) -> None:
            ran[frame.f_code] = frame.f_globals

        def noting(look_up: Any) -> Any:
            def note_name(owner: Any, name: str, *default: Any) -> Any:
                if is_followed(str(sys._getframe(1).f_globals.get("__name__"))):
                    self.names.add(name)  # It may be computed, and so in no code.
                return look_up(owner, name, *default)

            return note_name

        def note_import(name: str, package: str | None = None) -> Any:
            module = real[2](name, package)
            if is_followed(str(sys._getframe(1).f_globals.get("__name__"))):
                self._imported.add(module.__name__)
            return module

        vars(builtins).update(getattr=noting(getattr), hasattr=noting(hasattr))
        importlib.import_module = note_import
        sys.settrace(note_call)
        try:
            yield
        finally:
            sys.settrace(None)
            builtins.getattr, builtins.hasattr, importlib.import_module = real

    def questions(self, main: str) -> set[str]:
        """`main` is the name that the application's script has in this process."""
        questions = {f"value {label_of(module, main)}" for module in self._imported}
        # An import during the trace runs whatever finders this machine's installers have added.
        owners = (getattr(finder, "__module__", "") for finder in sys.meta_path)
        finders = {name for name in owners if name.startswith(("_", "pkg_resources", "six"))}
        for code, names in self._ran.items():
            module = str(names.get("__name__"))
            if not is_followed(module) or code.co_filename.startswith(OWN_FOLDERS):
                continue
            # The DSL runs a definition again, and Python imports, in code that is no function.
            if code.co_name != "<module>" and module.partition(".")[0] not in finders:
                questions.update(self._about_code(code, names, main))
        settings = {f"setting {name}" for name in self.names & SETTINGS.keys()}
        return questions | settings | self._about_the_dsl()

    def _about_code(self, code: CodeType, names: dict[str, Any], main: str) -> Iterator[str]:
        module, codes = str(names.get("__name__")), codes_in(code)
        self.names.update(name for each in codes for name in each.co_names)
        if not file_of(module) or code.co_filename.startswith("<"):
            return
        label = label_of(module, main)
        yield f"source {label}"
        steps = (step for each in codes for step in dis.get_instructions(each))
        used = {step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
        if used & {"globals", "eval"}:
            used |= set(names)
        if "argv" in code.co_names and "sys" in used:
            raise Undescribable("its trace reads sys.argv")
        if _BY_TEXT.intersection(code.co_names):
            texts = (each for each in code.co_consts if isinstance(each, str))
            self.names.update(p for text in texts for p in text.split(".") if p.isidentifier())
        yield from (
            f"value {label}:{each}" for each in used if each not in ("__name__", "__file__")
        )
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME":
                yield from (f"value {label_of(m, main)}" for m in _imported(step.argval, names))

    def _about_the_dsl(self) -> set[str]:
        questions, classes, heirs = set[str](), set(), set[str | None]()
        named: dict[str, set[str]] = {}  # by each module's code that ran
        for code, names in self._ran.items():
            named.setdefault(home := str(names.get("__name__")), set()).update(code.co_names)
            if is_dsl(home):
                tables = (name for name in code.co_names if _is_table(name, names.get(name)))
                questions.update(f"value {home}:{name}" for name in tables)
        for place, function in dsl_functions():
            home, _, path = place.partition(":")
            if "." not in path and function.__module__ != home and path not in named.get(home, ()):
                continue  # It is only imported there.
            # Many share one decorator's code, so what is inside that tells which of them ran.
            inner = function if is_followed(home_of(function)) else inspect.unwrap(function)
            if getattr(inner, "__code__", None) in self._ran and not is_foundation(home_of(inner)):
                questions.add(f"function {place}")
                if "." in path:
                    classes.add(look_up(home, path.partition(".")[0]))
        while classes:
            children = {child for cls in classes for child in type.__subclasses__(cls)}
            classes = {child for child in children if is_dsl(child.__module__)}
            heirs.update(map(reference_to, classes))
        # A question for each module, so that most are the same for every trace.
        groups = itertools.groupby(sorted(filter(None, heirs)), lambda name: name.partition(":")[0])
        return questions | {f"added {' '.join(group)}" for _, group in groups}
