"""How many blocks share a row."""

from typing import NamedTuple

import cutlass
from cutlass import Int32


class Gpu(NamedTuple):
    sms: Int32
    largest_cluster: Int32

    def cluster(self, wanted: Int32) -> Int32:
        """The greatest power of two that is at most `wanted` and fits, or 1."""
        most = cutlass.min(wanted, self.largest_cluster)
        return 1 + sum(Int32(most >= 2 * half) * half for half in (1, 2, 4, 8))
