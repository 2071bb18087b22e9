# out[rows of group g] = a[rows of group g] @ b[g].T, where offsets[g] is the end of those rows.
name: grouped_gemm
entry: grouped.py:Grouped
targets: sm_90a   # No other GPU has WGMMA, so no other target builds.
matrix:
  dtype: [bf16, f16]
  gathered: [false, true]       # row i of the product is then made from a[indices[i]]
tune:
  tile: [[128, 256], [128, 128]]
  cluster: [[1, 2], [2, 1], [1, 1]]
where: not gathered or cluster[1] == 1
default_build: tile == [128, 256]
init: {tile: tile, cluster: cluster}
dims:
  m: {leading: true, max: 2**30}
  n: {multiple_of: 8, max: 2**24}
  k: {multiple_of: 8, max: 2**24}
  groups: {max: 2**20}
  tokens: {leading: true}
args:
  a:       {input: dtype, shape: [tokens if gathered else m, k], strides: [_, 1], large: true}
  b:       {input: dtype, shape: [groups, n, k], strides: [_, _, 1], large: true}
  out:     {output: dtype, shape: [m, n], strides: [_, 1], large: true}
  offsets: {input: i32, shape: [groups]}
  indices: {input: i32, shape: [m], if: gathered}
  blocks:    {scalar: i32, value: "active_clusters(cluster[0] * cluster[1])"}
  stream:  stream
