"""The names that one variant's formulas can use."""

from typing import Any

from runtime._formats.device import FACTS
from runtime._formats.dtypes import SCALAR_DTYPES, DType
from runtime._formats.targets import Target

from .model import Spec, walk_args
from .operators import choose
from .values import ACTIVE_CLUSTERS, FREE, Late, as_stored, variable

MAX_FACT = (1 << 31) - 1


def number_kind(dtype: DType) -> type:
    return float if dtype.is_float else bool if dtype.name == "bool" else int


class VariantScope(dict[str, Any]):
    """Names are evaluated on first use, so that `where` and `if` can shield them."""

    def __init__(self, spec: Spec, target: Target, axes: dict[str, Any]) -> None:
        super().__init__(axes, target=str(target), sm=target.sm, _=FREE)
        self.spec = spec
        self.axes = axes
        self._pending: set[str] = set()

    @property
    def context(self) -> str:
        settings = [f"{axis}={as_stored(value)}" for axis, value in self.axes.items()]
        return f" (For {', '.join([*settings, self['target']])}.)"

    def __missing__(self, name: str) -> Any:
        if name in self.spec.lets:
            self[name] = self.spec.lets[name].fixed(self)
        elif name == ACTIVE_CLUSTERS:
            self[name] = self.spec.device[name](self) if name in self.spec.device else {}
        elif name in self.spec.device:
            self[name] = self.spec.device[name].integer(self, 1, MAX_FACT)
        elif name in self.spec.dims:
            self[name] = variable(name)
        else:
            self[name] = self._scalar_or_fact(name)
        return self[name]

    def _scalar_or_fact(self, name: str) -> Any:
        for arg, conditions in walk_args(self.spec.args):
            if arg.name == name and arg.kind == "scalar" and (arg.from_caller or name not in FACTS):
                if name in self._pending:
                    raise arg.location.error("this argument is defined by itself.")
                self._pending.add(name)
                try:
                    if not all(condition.holds(self) for condition in conditions):
                        return None
                    if "value" in arg.keys:
                        return arg.keys["value"](self)
                    kind = number_kind(arg.keys["scalar"].dtype(self, SCALAR_DTYPES))
                    given = variable(f"{name}.value", kind)
                    default = arg.keys["default"](self) if "default" in arg.keys else None
                    if isinstance(default, Late):
                        return choose(variable(f"{name}.given", bool), given, default)
                    return given
                finally:
                    self._pending.remove(name)
        return variable(f"device.{name}(0)")
