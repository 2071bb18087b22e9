# out = silu(a @ gate.T) * (a @ up.T), where b holds the gate's rows and then up's.
name: gemm_swiglu
entry: flexible.kernel:Flexible
targets: sm_90a   # No other GPU has WGMMA, so no other target builds.
matrix:
  dtype: [bf16, f16]
  early_weight: [false, true]   # true reads b before the PDL wait: no running kernel may write it
defaults:
  early_weight: false
init: {early_weight: early_weight, gated: true}
dims:
  m: {leading: true, max: 2**30}
  both: {multiple_of: 16, max: 65535 * 64}
  k: {multiple_of: 8, max: 2**24}
args:
  a:    {input: dtype, shape: [m, k], strides: [_, 1], large: true}
  b:    {input: dtype, shape: [both, k], strides: [_, 1], large: true}
  out:  {output: dtype, shape: [m, both // 2], strides: [_, 1], large: true}
  bias: none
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
