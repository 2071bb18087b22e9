"""The paged cache of keys and values."""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from access import divide, load_if, within
from builder.device import words


class Place(NamedTuple):
    page: Int32  # as the table has it, so it may lie outside the cache
    slot: Int32


class Cache(NamedTuple):
    k_cache: cute.Tensor  # (page, slot, head, column)
    v_cache: cute.Tensor
    page_table: cute.Tensor
    lengths: cute.Tensor

    def capacity(self) -> Int32:
        """The most tokens that a row of the table reaches."""
        return self.page_table.shape[1] * self.k_cache.shape[1]

    def length(self, row: Int32) -> Int32:
        return words.load_volatile(words.address_of(self.lengths, row), 1)[0]

    def locate(self, row: Int32, position: Int32) -> Place:
        entry, slot = divide(position, self.k_cache.shape[1])
        address = words.address_of(self.page_table, row, entry)
        (page,) = load_if(within(position, self.capacity()), address, 1, otherwise=-1)
        return Place(page, slot)

    def has(self, place: Place) -> Boolean:
        return within(place.page, self.k_cache.shape[0])

    def key_address(self, place: Place, head: Int32, column: Int32) -> Int64:
        return words.address_of(self.k_cache, *place, head, column)

    def value_address(self, place: Place, head: Int32, column: Int32) -> Int64:
        return words.address_of(self.v_cache, *place, head, column)
