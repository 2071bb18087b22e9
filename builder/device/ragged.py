"""One TMA descriptor for runs of rows of any length, each cut off at its own end.

The descriptor says that the matrix has 2**30 rows, and a run is placed so that it ends with them.
Two more axes cancel that displacement: what they leave over is a multiple of 2**64.
"""

from typing import Any

from cutlass import Int32, Int64, cute

from ._tracing import Number

__all__ = ["corner", "view"]

_ROWS = 1 << 30


def view(matrix: cute.Tensor) -> cute.Tensor:
    """What to give `tma.load_map` or `tma.store_map` for a row-major matrix."""
    pitch, unit = Int64(matrix.stride[0]), 128 // matrix.element_type.width
    pitch, back = (cute.assume(stride, unit) for stride in (pitch, (1 << 34) - pitch))
    shape = (_ROWS, matrix.shape[1], _ROWS + 1, _ROWS + 1)
    return cute.make_tensor(
        matrix.iterator, cute.make_layout(shape, stride=(pitch, 1, back, pitch))
    )


def corner(start: Number, stop: Number, row: Number, column: Number) -> tuple[Any, ...]:
    """For `tma.load` or `tma.store`: the tile at `row` within the run from `start` to `stop`."""
    return _ROWS - (stop - start) + row, column, Int32(_ROWS), stop
