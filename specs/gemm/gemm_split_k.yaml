# The skinny gemm for a small n and a long k, which it splits over the whole GPU.
name: gemm_split_k
entry: skinny.py:SplitK
targets: sm_90a   # No other GPU has WGMMA, so no other target builds.
matrix:
  dtype: [bf16, f16]
  biased: [false, true]
  early_weight: [false, true]   # true reads b before the PDL wait: no running kernel may write it
defaults:
  early_weight: false
tune:
  rows: [16, 64]
init: {rows: rows, early_weight: early_weight}
dims:
  m: {leading: true, max: rows}
  n: {multiple_of: 8, max: 65535 * 64}
  k: {multiple_of: 8, max: 2**24}
  floats: {}
args:
  a:         {input: dtype, shape: [m, k], strides: [_, 1], large: true}
  b:         {input: dtype, shape: [n, k], strides: [_, 1], large: true}
  out:       {output: dtype, shape: [m, n], strides: [_, 1], large: true}
  workspace: {inout: f32, shape: [floats]}   # zeros, which each call leaves as zeros
  bias:      {input: dtype, shape: [n], if: biased}
  blocks:    {scalar: i32, value: sm_count}
  stream:    stream
when: floats >= ceil_div(n, 64) * (64 * rows + 4)
