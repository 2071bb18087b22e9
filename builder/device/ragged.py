"""One TMA descriptor for runs of rows of any length, each cut off at its own end.

The idea is Triton's ragged TMA. TMA cuts a tile off only at the end of an axis, so the descriptor
claims R = 2**30 rows, and a run of n rows is placed so that it ends with them: its row r gets the
coordinate R - n + r. Two more axes then move the address back to the run. With a pitch of p, their
strides are 2**34 - p and p, and their coordinates R and `stop`. The offset in elements is

    (R - n + r) p + R (2**34 - p) + stop p  =  (start + r) p + 2**64

and the 2**64 vanishes, since addresses wrap.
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
