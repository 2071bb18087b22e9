"""The host function, the kernel's entry, and the loop of the warps that multiply."""

from functools import partial
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, GridConstant, Int32, Int64, const_expr, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

import boxes
from access import VECTOR, WARP, lane_index, read_shared, read_shared_if
from builder.device import pdl
from builder.device.flow import either, fold, least, when
from warp_mma import Dots, lane_parts, no_dots

from . import results, weights
from .plan import ATOM, CHUNK, GROUP, SUMS, THREADS, WARP_SUMS_BYTES, WARPS, Plan, make_plan
from .rows import Rows, meet, pairwise_sum, shared_floats
from .weights import Place, Ring

SPAN = CHUNK // WARPS
# A lane takes two neighbouring vectors of each atom. With the swizzle, no two then share a bank.
OWN_VECTORS = [(atom, second) for atom in range(SPAN // ATOM) for second in (0, 1)]


class Block:
    def __init__(self, plan: Plan, a: cute.Tensor) -> None:
        self.base = Int32(cute.arch.get_dyn_smem(Int64, 1024).toint())
        self.a, self.ring, self.rows = a, Ring(self.base, plan), Rows(self.base, plan, a)
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.turns = plan.turns + Int32(cute.arch.block_idx()[0] < plan.longer_blocks)

    def multiply_group(self, turn: Int32, place: Place) -> tuple[Place, Dots]:
        """This warp's span of each chunk. Past the last column, TMA gives zeros."""
        ring, (major, minor), (m, k) = self.ring, lane_parts(), self.a.shape
        row = self.rows.address(least(major, m - 1), self.warp * (SPAN // VECTOR) + 2 * minor)
        in_stage = 2 * (self.warp * SPAN * GROUP + major * ATOM) + 16 * (2 * minor ^ major)
        refills = (self.turns - turn) * ring.plan.chunks - ring.plan.stages  # that are yet to come

        def take_chunk(chunk: Int32, carried: tuple[Place, Dots]) -> tuple[Place, Dots]:
            (place, dots), remaining = carried, k - chunk * CHUNK - self.warp * SPAN
            in_row = row + 2 * CHUNK * chunk
            lefts = [
                read_shared_if(atom * ATOM < remaining, in_row + 2 * ATOM * atom + 16 * second)
                for atom, second in OWN_VECTORS
            ]
            cute.arch.mbarrier_wait(ring.full(place.stage), place.phase)
            start = ring.address(place.stage)
            rights = [
                read_shared(start + (in_stage ^ 16 * second) + 2 * GROUP * ATOM * atom)
                for atom, second in OWN_VECTORS
            ]
            for left, right in zip(lefts, rights, strict=True):
                dots = dots.plus(self.a.element_type, left, right)
            when(chunk < refills, partial(ring.release, place.stage))
            return ring.after(place), dots

        ended: tuple[Place, Dots] = fold(0, ring.plan.chunks, take_chunk, (place, no_dots()))
        return ended

    def group(self, turn: Int32) -> Int32:
        return cute.arch.block_idx()[0] + turn * cute.arch.grid_dim()[0]

    def multiply_all(self, result: results.Plain, first_addend: Int32) -> None:
        """The warps take turns to add up a group. Each reads its addends a whole round before."""

        def take_group(turn: Int32, carried: tuple[Place, Int32]) -> tuple[Place, Int32]:
            (place, dots), addend = self.multiply_group(turn, carried[0]), carried[1]
            slots = self.base + SUMS + (turn & 1) * WARPS * WARP_SUMS_BYTES + 8 * lane_index()

            def sums_of(warp: Any) -> cute.Tensor:
                return shared_floats(slots + warp * WARP_SUMS_BYTES, 2)

            def finish() -> Int32:
                total = pairwise_sum([sums_of(warp).load() for warp in range(WARPS)])
                result.write(self.group(turn), total, addend)
                return result.read_addend(self.group(turn + WARPS), turn + WARPS < self.turns)

            own = sums_of(self.warp)
            own[0], own[1] = dots.own()
            meet()
            return place, either(turn & (WARPS - 1) == self.warp, finish, lambda: addend, addend)

        fold(0, self.turns, take_group, (weights.first_place(), first_addend))


class Gemv:
    def __init__(self, early_weight: bool, gated: bool = False) -> None:
        self.early_weight, self.gated = early_weight, gated

    @cute.jit
    def __call__(
        self,
        a: cute.Tensor,
        b: cute.Tensor,
        out: cute.Tensor,
        residual: cute.Tensor | None,
        norm_weight: cute.Tensor | None,
        eps: Float32,
        sms: Int32,
        stream: CUstream,
    ) -> None:
        rows = a.shape[0] + const_expr(norm_weight is not None)
        plan, blocks = make_plan(rows, b.shape[0], b.shape[1], sms)
        tensor_map = weights.make_map(b, self.gated)
        self.kernel(a, tensor_map, out, residual, norm_weight, eps, plan).launch(
            grid=(blocks, 1, 1),
            block=(THREADS + WARP, 1, 1),
            smem=plan.shared_bytes,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self,
        a: cute.Tensor,
        b: GridConstant[TensorMap],
        out: cute.Tensor,
        residual: cute.Tensor | None,
        norm_weight: cute.Tensor | None,
        eps: Float32,
        plan: Plan,
    ) -> None:
        pdl.release()
        block, tensor_map = Block(plan, a), boxes.address_of(b)
        result = (results.Gated if self.gated else results.Plain)(out, residual)
        loads = block.warp == WARPS
        when(loads, partial(boxes.prefetch_maps, tensor_map))
        when(loads, block.ring.prepare)
        cute.arch.barrier()
        compute = partial(self.compute, block, result, norm_weight, eps)
        either(loads, partial(self.load, block, tensor_map), compute, None)

    def load(self, block: Block, tensor_map: Int64) -> None:
        with cute.arch.elect_one():
            weights.load(block.ring, tensor_map, block.turns, self.gated, self.early_weight)

    def compute(
        self, block: Block, result: results.Plain, norm_weight: cute.Tensor | None, eps: Float32
    ) -> None:
        if not self.early_weight:
            pdl.wait()
        if norm_weight is not None:
            block.rows.fetch_weight(norm_weight)
        if self.early_weight:
            pdl.wait()
        block.rows.fetch()
        addend = result.read_addend(block.group(block.warp), block.warp < block.turns)
        when(self.early_weight and cute.arch.thread_idx()[0] == 0, block.ring.end_waiting)
        block.rows.await_own_copies()
        if norm_weight is not None:
            block.rows.normalise(eps)
        meet()
        block.multiply_all(result, addend)
