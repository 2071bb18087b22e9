"""A stand-in tensor's run-time extent or stride.

The DSL's own answers questions about a size from its type: any two are equal, and none is zero.
A struct that asked would fix that answer into the kernel. This one answers only what holds for
every call.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import cutlass
from cutlass import cute

from runtime._formats.signature import Dim

from .._errors import VariantError

_MAX_DIVISIBILITY = 1 << 30


class RunTimeSize(cute.SymInt):  # type: ignore[misc]
    def __init__(self, bits: int, fixed: int, dims: Sequence[Dim]) -> None:
        """It is the product of `fixed` and the dims."""
        self.struct = ""  # the innermost that holds its tensor
        self._factors = (fixed, *sorted(dim.name for dim in dims))
        self._multiple = fixed * math.prod(dim.multiple_of for dim in dims)
        self._low = fixed * math.prod(dim.min for dim in dims)
        self._high = fixed * math.prod(dim.max for dim in dims)
        told = self._multiple
        if told > _MAX_DIVISIBILITY:
            told = math.gcd(told, _MAX_DIVISIBILITY)
        super().__init__(bits, divisibility=told)

    def _refuse(self, *_: object) -> NoReturn:
        name = " * ".join(str(factor) for factor in self._factors if factor != 1)
        raise VariantError(
            f"{self.struct or 'the entry'} compares, computes with or keeps the run-time size "
            f"{name} when it is constructed, which would fix the result at build time. Use it in "
            "the @cute.jit function, or give the field in the spec with `const` or `value:`."
        )

    def __eq__(self, other: object) -> bool:
        if isinstance(other, RunTimeSize):
            return self._factors == other._factors or self._refuse()
        if isinstance(other, cutlass.Numeric):
            other = other.value
        if other is None or isinstance(other, str | tuple | list):
            return False
        if not isinstance(other, numbers.Real):
            self._refuse()  # It may hold a number, as an array does.
        number: Any = other.item() if hasattr(other, "item") else other  # NumPy's would overflow.
        possible = self._low <= number <= self._high and number % self._multiple == 0
        return possible and (self._low == self._high or self._refuse())

    def __hash__(self) -> int:
        return 0  # So a set or a dict of sizes has to compare them.

    def __bool__(self) -> bool:
        return self != 0

    def __mod__(self, other: Any) -> int:
        return 0 if isinstance(other, int) and self._multiple % other == 0 else self._refuse()

    __lt__ = __le__ = __gt__ = __ge__ = __index__ = __int__ = __float__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __rmod__ = _refuse
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __pow__ = _refuse
    __and__ = __lshift__ = __rshift__ = _refuse
    __c_pointers__ = _refuse  # As a struct's field, the DSL's own would be passed as zero.
