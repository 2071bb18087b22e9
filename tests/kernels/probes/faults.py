"""Kernels with the faults that racecheck and synccheck must find."""

from cutlass import Int32, cute

THREADS = 64


@cute.kernel
def race_kernel(out):
    thread = cute.arch.thread_idx()[0]
    shared = cute.make_tensor(cute.arch.alloc_smem(Int32, THREADS), cute.make_layout(THREADS))
    shared[thread] = thread
    out[thread] = shared[THREADS - 1 - thread]  # The other warp's, with no barrier between.


@cute.jit
def race(out, stream):
    race_kernel(out).launch(grid=1, block=THREADS, stream=stream)


@cute.kernel
def outside_mask_kernel(out, lanes: Int32):
    lane = cute.arch.thread_idx()[0]
    shared = cute.make_tensor(cute.arch.alloc_smem(Int32, 32), cute.make_layout(32))
    shared[lane] = lane
    mask = cute.arch.vote_ballot_sync(lane < lanes)
    if lane <= lanes:  # One more lane than the mask has.
        cute.arch.sync_warp(mask)
        out[lane] = shared[lanes - lane]


@cute.jit
def outside_mask(out, lanes: Int32, stream):
    outside_mask_kernel(out, lanes).launch(grid=1, block=32, stream=stream)
