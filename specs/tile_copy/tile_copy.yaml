# dst = src, for matrices of any size whose rows start on 16-byte boundaries.
name: tile_copy
entry: kernel.py:TileCopy
targets: [sm_90a, sm_100f, sm_120f]
matrix:
  dtype: [bf16, f16, f32]
tune:
  cluster: [2, 1]
where: cluster == 1 or sm < 120   # PTX advises against TMA's multicast there
init:
  cluster: cluster
  tile_rows: 64
  tile_columns: 2048 // bits(dtype)
dims:
  m: {}
  n: {}
args:
  src:    {input: dtype, shape: [m, n], strides: [_, 1], large: true}
  dst:    {output: dtype, shape: [m, n], strides: [_, 1], large: true, in_place: [src]}
  stream: stream
# TMA stores whole 16-byte units, and the grid's second axis ends at 65,535.
when: n * bits(dtype) % 128 == 0 and n <= 65535 * (2048 // bits(dtype))
