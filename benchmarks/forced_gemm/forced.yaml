# Every tile that the cost model of `gemm` could choose, for benchmarks/gemm_tiles.py and the tests.
name: forced_gemm
entry: forced.py:Forced
import_roots: [../../specs/gemm]
targets: sm_90a
matrix:
  result: [rounded, biased, unrounded, gated]
init: {early_weight: result == 'biased', gated: result == 'gated'}
dims:
  m: {max: 2**20}
  n: {multiple_of: 8, max: 2**20}
  k: {multiple_of: 8, max: 2**20}
args:
  a:   {input: bf16, shape: [m, k], strides: [_, 1]}
  b:   {input: bf16, shape: [2 * n if result == 'gated' else n, k], strides: [_, 1]}
  out: {output: f32 if result == 'unrounded' else bf16, shape: [m, n], strides: [_, 1]}
  tile:
    struct: flexible.geometry:Tile
    fields:
      groups:  {scalar: i32, min: 1, max: 2}
      slabs:   {scalar: i32, min: 1, max: 16}
      swapped: {scalar: i32, min: "0 if result in ['rounded', 'biased'] else 1", max: 1}
      high:    {scalar: i32, min: 1, max: 4}
      wide:    {scalar: i32, min: 1, max: 4}
      parts:   {scalar: i32, min: 1, max: "min(ceil_div(k, 64), 16)"}
      folds:   {scalar: i32, min: 1, max: 2}
      holds:   {scalar: i32, min: 0, max: 1, default: 0}
  bias: {input: bf16, shape: [n], if: result == 'biased'}
  most_clusters: {scalar: i32, min: 1, default: 1024}   # Fewer give each more tiles.
  resident:
    scalar: i32
    # Blocks that split K have one tile each, and may then run in several waves.
    value: >-
      2**30 if parts > 1 else min(most_clusters, sm_count if high * wide == 1
      else active_clusters(2) if high * wide == 2 else active_clusters(4))
  stream: stream
when:
  - high != 3 and wide != 3 and high * wide <= 4
  - folds == 1 or (groups == 2 and swapped == 1 and parts == 1 and slabs in [4, 5, 6, 7, 8])
