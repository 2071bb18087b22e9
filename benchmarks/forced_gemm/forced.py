"""The flexible GEMM with its tile given by the caller, and no cost model."""

from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flexible.geometry import Tile
from flexible.kernel import Flexible


class Forced(Flexible):
    @cute.jit
    def __call__(
        self,
        a: cute.Tensor,
        b: cute.Tensor,
        out: cute.Tensor,
        bias: cute.Tensor | None,
        tile: Tile,
        most_clusters: Int32,
        resident: Int32,
        stream: CUstream,
    ) -> None:
        room = self.room(tile, a.shape[0], b.shape[0], resident)
        self.launch(a, b, out, bias, tile, resident, room, stream)
