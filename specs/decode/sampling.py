"""Chooses a token for each row of logits.

With Gumbel noise on each logit, the greatest is a draw from their softmax. So sampling is the same
single pass as the greedy choice, and no sum's order can change its result.
"""

import math

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from access import unsigned
from builder.device import pdl, words
from builder.device.flow import pick
from builder.device.reductions import ClusterReducer, Reduction
from clusters import Gpu

THREADS = 512
DRAWS = 4  # from one counter
UNROLL = 4
NO_TOKEN = -1.0
MULTIPLIERS = (0xD2511F53 - 2**32, 0xCD9E8D57 - 2**32)
KEY_STEPS = (0x9E3779B9 - 2**32, 0xBB67AE85 - 2**32)
Choice = tuple[Float32, ...]  # a score and its token, which f32 holds exactly


def better(a: Choice, b: Choice) -> Choice:
    first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return pick(first, Float32(a[0]), b[0]), pick(first, Float32(a[1]), b[1])


BEST = Reduction((-math.inf, NO_TOKEN), better)


def candidate(score: Float32, token: Int32) -> Choice:
    """A NaN beats everything, and names no token."""
    is_number = score == score
    return pick(is_number, score, math.inf), pick(is_number, Float32(token), NO_TOKEN)


def philox(seed: Int64, first: Int32, second: Int32) -> list[Int32]:
    """Philox4x32-10 (Salmon et al., 2011) of the counter (first, second, 0, 0)."""
    state, key = [first, second, Int32(0), Int32(0)], [Int32(seed), Int32(seed >> 32)]
    for _ in range(10):
        state = [
            unsigned("mul.hi.u32", state[2], MULTIPLIERS[1]) ^ state[1] ^ key[0],
            state[2] * MULTIPLIERS[1],
            unsigned("mul.hi.u32", state[0], MULTIPLIERS[0]) ^ state[3] ^ key[1],
            state[0] * MULTIPLIERS[0],
        ]
        key = [word + step for word, step in zip(key, KEY_STEPS, strict=True)]
    return state


def gumbel(bits: Int32) -> Float32:
    """-log(-log(1 - u)). The winners have a small u, where f32 is finest."""
    whole = unsigned("cvt.rn.f32.u32", bits, result=Float32)
    u = cute.arch.fmin((whole + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    exponential = pick(u < 2.0**-5, series, -cute.math.log(1 - u, fastmath=True))
    return -cute.math.log(exponential, fastmath=True)


@cute.kernel
def sample_kernel(
    logits: cute.Tensor,
    temperatures: cute.Tensor,
    seeds: cute.Tensor,
    lengths: cute.Tensor,
    tokens: cute.Tensor,
    advance: Int32,
) -> None:
    (block, row, _), blocks = cute.arch.block_idx(), cute.arch.grid_dim()[0]
    thread, threads = block * THREADS + cute.arch.thread_idx()[0], blocks * THREADS
    reducer, width = ClusterReducer(BEST, blocks, THREADS), logits.shape[1]
    pdl.release()
    pdl.wait()
    (length,) = words.load_pinned(words.address_of(lengths, row), 1)
    temperature, seed, own = temperatures[row], seeds[row], logits[row, None]
    best = Float32(-math.inf), Float32(NO_TOKEN)
    scores = cute.make_rmem_tensor((DRAWS, UNROLL), Float32)
    for start in cutlass.range(thread, cute.ceil_div(width, DRAWS), UNROLL * threads, unroll=1):
        for step in cutlass.range_constexpr(UNROLL):
            for draw in cutlass.range_constexpr(DRAWS):
                token = (start + step * threads) * DRAWS + draw
                scores[draw, step] = Float32(own[cutlass.min(token, width - 1)])
        if temperature > 0:
            for step in cutlass.range_constexpr(UNROLL):
                bits = philox(seed, start + step * threads, length)
                for draw in cutlass.range_constexpr(DRAWS):
                    scores[draw, step] += temperature * gumbel(bits[draw])
        for step in cutlass.range_constexpr(UNROLL):
            for draw in cutlass.range_constexpr(DRAWS):
                token = (start + step * threads) * DRAWS + draw
                score = pick(token < width, scores[draw, step], -math.inf)
                best = better(best, candidate(score, token))
    _, chosen = reducer.reduce(best)
    if thread == 0:
        tokens[row] = Int32(chosen)
        if length > 0:
            lengths[row] = length + advance


@cute.jit
def sample(
    logits: cute.Tensor,
    temperatures: cute.Tensor,
    seeds: cute.Tensor,
    lengths: cute.Tensor,
    tokens: cute.Tensor,
    advance: Int32,
    gpu: Gpu,
    stream: CUstream,
) -> None:
    useful = cute.ceil_div(logits.shape[1], THREADS * DRAWS * UNROLL)
    blocks = gpu.cluster(cutlass.min(useful, 2 * gpu.sms // logits.shape[0]))
    sample_kernel(logits, temperatures, seeds, lengths, tokens, advance).launch(
        grid=(blocks, logits.shape[0], 1),
        block=(THREADS, 1, 1),
        cluster=(blocks, 1, 1),
        stream=stream,
        use_pdl=True,
    )
