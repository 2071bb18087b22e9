# quack-kernels 0.6.5: out[l] = alpha * a[l] @ b[l].T, persistent, with TMA and WGMMA.
name: gemm
entry: quack.gemm_default_epi:GemmDefaultSm90
targets: sm_90a
matrix:
  dtype: [bf16, f16]
tune:
  tile_m: [128]
  tile_n: [192]
  cluster_m: [2, 1]
  cluster_n: [1]
init:
  acc_dtype: f32
  a_dtype: dtype
  tile_shape_mnk: [tile_m, tile_n]
  cluster_shape_mnk: [cluster_m, cluster_n, 1]
dims:
  l: {}
  m: {}
  n: {}
  k: {}
args:
  a:   {input: dtype, shape: [l, m, k], strides: [_, _, 1], param: mA}
  b:   {input: dtype, shape: [l, n, k], strides: [_, _, 1], param: mB}
  out: {output: dtype, shape: [l, m, n], strides: [_, _, 1], param: mD}
  mC:  none
  epilogue_args:
    struct: quack.gemm_default_epi:GemmDefaultSm90.EpilogueArguments
    fields:
      alpha: {scalar: f32, default: 1}
  scheduler_args:
    struct: quack.tile_scheduler:TileSchedulerOptions
    fields:
      max_active_clusters: {scalar: i32, value: active_clusters(cluster_m * cluster_n)}
  varlen_args: none
  stream: stream
