# out = rmsnorm(x + residual) * weight. The sum is normalised as it is stored in residual_out.
name: rmsnorm
entry: kernel.py:RMSNorm
targets: [sm_90a, sm_100a]
matrix:
  dtype: [bf16, f16]
  hidden: [2048, 4096, 5120, 7168, 8192]
  fused: [false, true]
  early_weight: [false, true]   # true reads weight before the PDL wait: no running kernel may write it
defaults:
  early_weight: false
tune:
  threads: [256, 128]
init:
  hidden: hidden
  threads: threads
  early_weight: early_weight
dims:
  m: {}
args:
  x:            {input: dtype, shape: [m, hidden], strides: [_, 1], large: true}
  weight:       {input: dtype, shape: [hidden]}
  out:          {output: dtype, shape: [m, hidden], strides: [_, 1], large: true}
  residual:     {input: dtype, shape: [m, hidden], strides: [_, 1], large: true, if: fused}
  residual_out: {output: dtype, shape: [m, hidden], strides: [_, 1], large: true, if: fused}
  eps:          {scalar: f32, default: 1e-6, min: 0}
  stream:       stream
