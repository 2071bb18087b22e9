"""The shapes of cluster among which the cost model chooses."""

from typing import NamedTuple

from products import MMA_ROWS

from .geometry import MOST_GROUPS, SLAB


class Shape(NamedTuple):
    """A `Tile` but for its slabs."""

    groups: int
    swapped: bool
    high: int = 1
    wide: int = 1
    parts: int = 1
    folds: int = 1
    holds: bool = False

    @property
    def blocks(self) -> int:
        return self.high * self.wide * self.parts

    @property
    def totals(self) -> int:
        """That a block's warpgroups hold, each for 64 rows of the rigid side."""
        return self.groups * self.folds


def _shapes(
    groups: int, swapped: bool, *clusters: tuple[int, int, int], folds: int = 1, holds: bool = False
) -> list[Shape]:
    return [Shape(groups, swapped, *cluster, folds, holds) for cluster in clusters]


# Only shapes that are the best for some calls, since each one costs the host time.
SWAPPED = [
    *_shapes(1, True, (1, 1, 1), (2, 1, 1), (4, 1, 1), (1, 4, 1)),
    *_shapes(1, True, (1, 1, 2), (4, 1, 2), (1, 1, 3), (2, 1, 3), (1, 1, 4)),
    *_shapes(1, True, (2, 2, 4), (1, 1, 8)),
    *_shapes(1, True, (1, 1, 1), (1, 4, 1), holds=True),
    *_shapes(1, True, (1, 4, 2), holds=True),
    *_shapes(2, True, (1, 1, 1), (2, 1, 1)),
    *_shapes(2, True, (4, 1, 2), (2, 2, 2), (1, 1, 3), (2, 1, 3), (2, 2, 4)),
    *_shapes(2, True, (1, 1, 1), (1, 2, 1), (1, 4, 1), holds=True),
    *_shapes(2, True, (1, 1, 2), holds=True),
    *_shapes(2, True, (1, 1, 1), (1, 2, 1), folds=2, holds=True),
]
UNSWAPPED = [
    *_shapes(1, False, (1, 1, 1), (2, 1, 1), (4, 1, 1), (1, 4, 1)),
    *_shapes(1, False, (1, 1, 2), (2, 1, 2), (4, 1, 2), (1, 1, 4), (2, 2, 4)),
    *_shapes(1, False, (1, 1, 1), (4, 1, 1), holds=True),
    *_shapes(2, False, (2, 1, 1)),
    *_shapes(2, False, (1, 4, 2)),
    *_shapes(2, False, (1, 1, 1), (1, 4, 1), holds=True),
]
CLUSTER_SIZES = sorted({shape.blocks for shape in SWAPPED + UNSWAPPED})  # as the specs list them


def shapes_of(tile: tuple[int, int], cluster: tuple[int, int]) -> tuple[int, list[Shape]]:
    """The slabs and the shapes that make a tile of these rows and columns."""
    rows, columns = tile
    swapped = columns <= MOST_GROUPS * MMA_ROWS
    rigid, flexible = (columns, rows) if swapped else (rows, columns)
    splits = (1, 2, 4, 8) if rigid == MMA_ROWS else (1,)
    return flexible // SLAB, _shapes(rigid // MMA_ROWS, swapped, *((*cluster, n) for n in splits))
