"""Kernels for the primitives that the collectives are made of."""

import cutlass
from cutlass import BFloat16, Int32, Int64, const_expr, cute

from builder.device import cluster, lamport, multimem, peers, words
from builder.device.epochs import Call

THREADS = 128


@cute.kernel
def words_kernel(src, dst, count: cutlass.Constexpr, multicast: cutlass.Constexpr):
    at = cute.arch.thread_idx()[0] * count
    source = words.address_of(src, at)
    if const_expr(multicast):
        multimem.store(words.address_of(dst, 0, at), words.load_pinned(source, count))
        multimem.store_release(words.address_of(dst, 2, at), words.load_acquire(source))
    else:
        words.store_pinned(words.address_of(dst, 0, at), words.load_volatile(source, count))
        words.store_volatile(words.address_of(dst, 1, at), words.load_pinned(source, count))
        words.store_release(words.address_of(dst, 2, at), words.load_acquire(source))


@cute.jit
def copy_words(src, dst, count: cutlass.Constexpr, multicast: cutlass.Constexpr, stream):
    words_kernel(src, dst, count, multicast).launch(grid=1, block=THREADS, stream=stream)


@cute.kernel
def sentinel_kernel(src, cleaned, ready, wide):
    row = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    fragment = words.load_pinned(words.address_of(src, row))
    words.store_pinned(words.address_of(cleaned, row), lamport.without_negative_zeros(fragment))
    ready[row, 0] = Int32(lamport.is_ready(fragment, lamport.HALF))
    ready[row, 1] = Int32(lamport.is_ready(fragment, lamport.WORD))
    wide[row, None].store(words.to_floats(fragment, BFloat16))


@cute.jit
def inspect_fragments(src, cleaned, ready, wide, stream):
    sentinel_kernel(src, cleaned, ready, wide).launch(
        grid=src.shape[0] // THREADS, block=THREADS, stream=stream
    )


@cute.kernel
def rotate_kernel(src, dst):
    block, thread, (blocks, _, count) = (
        cute.arch.block_idx()[0],
        cute.arch.thread_idx()[0],
        src.shape,
    )
    layout = cute.make_layout((THREADS, count), stride=(count, 1))
    inbox = cutlass.memory.SmemAllocator().allocate_tensor(Int32, layout, 16)
    own = words.load_pinned(words.address_of(src, block, thread), count)
    neighbours = cluster.shuffle(own, (thread + 1) % 32)
    cluster.synchronize()
    cluster.store(inbox[thread, None].iterator, (block + 1) % blocks, neighbours)
    cluster.synchronize()
    dst[block, thread, None].store(inbox[thread, None].load())


@cute.jit
def rotate_words(src, dst, stream):
    """Each lane takes the next lane's words, and hands them to the next block."""
    shape = (src.shape[0], 1, 1)
    rotate_kernel(src, dst).launch(grid=shape, block=THREADS, cluster=shape, stream=stream)


@cute.kernel
def signal_kernel(table, link, transport: cutlass.Constexpr):
    call, everyone = Call(link, opens=True), peers.Everyone(table, transport)
    place = 1 + cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    everyone.store(4 * Int64(place), [place])
    call.when_grid_has_stored(lambda: everyone.store_release(Int64(0), call.number))


@cute.jit
def store_and_signal(table, link, blocks: Int32, transport: cutlass.Constexpr, stream):
    """Each word of every copy gets its index, and then the first gets the call's number."""
    signal_kernel(table, link, transport).launch(grid=blocks, block=THREADS, stream=stream)
