# out = a @ b.T + bias, as torch.nn.functional.linear computes it.
name: gemm
entry: forms.py:choose
targets: sm_90a   # No other GPU has WGMMA, so no other target builds.
matrix:
  dtype: [bf16, f16]
  biased: [false, true]
  early_weight: [false, true]   # true may read b before the PDL wait: no running kernel may write it
defaults:
  early_weight: false
tune:
  # Those 64 wide are the skinny form, which chooses its cluster from the sizes.
  tile: [[16, 64], [32, 64], [64, 64], [128, 64], [128, 128], [128, 256], [256, 128]]
  cluster: [[2, 1], [1, 2], [1, 1]]
let:
  skinny: tile[1] == 64
where: not skinny or cluster == [1, 1]
default_build: skinny or (tile[0] == 128 and cluster[1] == 1)
init: {tile: tile, cluster: cluster, early_weight: early_weight}
dims:
  m: {leading: true, max: 2**30}
  n: {multiple_of: 8, max: 65535 * 64}
  k: {multiple_of: 8, max: 2**24}
args:
  a:    {input: dtype, shape: [m, k], strides: [_, 1], large: true}
  b:    {input: dtype, shape: [n, k], strides: [_, 1], large: true}
  out:  {output: dtype, shape: [m, n], strides: [_, 1], large: true}
  bias: {input: dtype, shape: [n], if: biased}
  blocks:
    scalar: i32
    # A skinny tile gets no more blocks than the largest cluster that fits.
    value: >-
      min(sm_count, ceil_div(n, 64) * (8 if active_clusters(8) > 0 else 4 if active_clusters(4) > 0
      else 2 if active_clusters(2) > 0 else 1))
      if skinny else active_clusters(cluster[0] * cluster[1])
  stream: stream
when:
  - not skinny or m <= tile[0]
  - tile != [128, 64] or ceil_div(n, 64) <= sm_count
  - m > tile[0] or cluster[0] == 1
  - tile != [128, 128] or ceil_div(m, 128) * ceil_div(n, 128) <= sm_count
