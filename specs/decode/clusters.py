"""How many blocks share a row."""

from typing import NamedTuple

from cutlass import Int32

from builder.device.flow import least, power_of_two_below


class Gpu(NamedTuple):
    sms: Int32
    largest_cluster: Int32

    def cluster(self, wanted: Int32) -> Int32:
        """The greatest power of two that is at most `wanted` and fits, or 1."""
        return power_of_two_below(least(wanted, self.largest_cluster), 16)
