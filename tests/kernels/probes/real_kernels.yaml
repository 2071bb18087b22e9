name: assumed_clusters
entry: real_kernels.py:assumed_clusters
targets: sm_90a
tune: {pairs: [65, 66]}
device:
  active_clusters: {2: pairs}
args:
  out: {output: i32, shape: [2]}
  told: {const: active_clusters(2)}
  stream: stream
---
name: served_clusters
entry: real_kernels.py:served_clusters
targets: sm_90a
args:
  out: {output: i32, shape: [2]}
  told: {scalar: i32, value: active_clusters(2)}
  stream: stream
---
name: two_workspaces
entry: real_kernels.py:two_workspaces
targets: sm_90a
args:
  table: {input: i64, shape: [2]}
  first: {scalar: f32}
  stream: stream
---
name: encoded_im2col
entry: real_kernels.py:encoded_im2col
targets: sm_90a
dims: {b: {}, h: {}, w: {}}
args:
  image: {input: f32, shape: [b, h, w, 4]}
  out: {output: f32, shape: [64, 4]}
  padding: {scalar: i32}
  stream: stream
---
name: packed_rows
entry: real_kernels.py:packed_rows
targets: sm_90a
matrix: {dtype: [int4, f6e2m3, cutlass.Float6E3M2FN]}
dims: {m: {}}
args:
  packed: {input: dtype, shape: [m, 64], strides: [_, 1], align: 16}
  out: {output: u8, shape: [m, 8 * bits(dtype)]}
  stream: stream
