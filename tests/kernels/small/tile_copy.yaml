# The shipped tile_copy in its cluster form only, so that the runtime's tests have GPUs to refuse.
name: tile_copy
entry: ../../../specs/tile_copy/kernel.py:TileCopy
targets: [sm_90a, sm_100f]
matrix:
  dtype: [bf16, f16, f32]
init:
  tile_rows: 64
  tile_columns: 2048 // bits(dtype)
dims:
  m: {}
  n: {}
args:
  src:    {input: dtype, shape: [m, n], strides: [_, 1], large: true}
  dst:    {output: dtype, shape: [m, n], strides: [_, 1], large: true}
  stream: stream
# TMA stores whole 16-byte units, and the grid's second axis ends at 65,535.
when: n * bits(dtype) % 128 == 0 and n <= 65535 * (2048 // bits(dtype))
