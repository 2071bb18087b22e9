# out = a @ b.T + bias, as torch.nn.functional.linear computes it.
name: gemm
entry: flexible.kernel:Flexible
targets: sm_90a   # No other GPU has WGMMA, so no other target builds.
matrix:
  dtype: [bf16, f16]
  biased: [false, true]
  f32_out: [false, true]
  early_weight: [false, true]   # true reads b before the PDL wait: no running kernel may write it
defaults:
  f32_out: false
  early_weight: false
tune:
  # null leaves the tile and the cluster to the cost model, for each call.
  tile: [null, [16, 64], [32, 64], [64, 64], [128, 64], [128, 128], [128, 256], [256, 128]]
  cluster: [[2, 1], [1, 2], [1, 1]]
where:
  - cluster == [1, 1] or (tile != null and tile[1] > 64)
  - tile == null or not f32_out
default_build: tile == null
init: {early_weight: early_weight, tile: tile, cluster: cluster}
dims:
  m: {leading: true, max: 2**30}
  n: {multiple_of: 8, max: 65535 * 64}
  k: {multiple_of: 8, max: 2**24}
args:
  a:    {input: dtype, shape: [m, k], strides: [_, 1], large: true}
  b:    {input: dtype, shape: [n, k], strides: [_, 1], large: true}
  out:  {output: f32 if f32_out else dtype, shape: [m, n], strides: [_, 1], large: true}
  bias: {input: dtype, shape: [n], if: biased}
  resident:   # clusters of each size that the GPU runs at once
    tuple:
      of_1:  {scalar: i32, value: sm_count}
      of_2:  {scalar: i32, value: active_clusters(2)}
      of_3:  {scalar: i32, value: active_clusters(3)}
      of_4:  {scalar: i32, value: active_clusters(4)}
      of_6:  {scalar: i32, value: active_clusters(6)}
      of_8:  {scalar: i32, value: active_clusters(8)}
      of_16: {scalar: i32, value: active_clusters(16)}
  stream: stream
