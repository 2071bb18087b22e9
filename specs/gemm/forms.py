"""The entry of gemm.yaml."""

from products import MMA_ROWS
from skinny import Skinny
from tiled import Dense


def choose(tile: tuple[int, int], cluster: tuple[int, int], early_weight: bool) -> Skinny | Dense:
    return Skinny(tile[0], early_weight) if tile[1] == MMA_ROWS else Dense(tile, cluster)
