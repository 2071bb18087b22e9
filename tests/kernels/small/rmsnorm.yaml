# The shipped rmsnorm with fixed widths only, so that the runtime's tests have calls to refuse.
name: rmsnorm
entry: ../../../specs/rmsnorm/kernel.py:RMSNorm
targets: [sm_90a, sm_100f]
matrix:
  dtype: [bf16, f16]
  hidden: [2048, 4096, 7168]
  fused: [false, true]
  early_weight: [false, true]
defaults:
  early_weight: false
tune:
  threads: [256, 128]
init:
  threads: threads
  early_weight: early_weight
  form: {text: narrow}
dims:
  m: {leading: true}
args:
  x:            {input: dtype, shape: [m, hidden], strides: [_, 1], large: true}
  weight:       {input: dtype, shape: [hidden]}
  out:          {output: dtype, shape: [m, hidden], strides: [_, 1], large: true, in_place: [x, residual]}
  residual:     {input: dtype, shape: [m, hidden], strides: [_, 1], large: true, if: fused}
  residual_out: {output: dtype, shape: [m, hidden], strides: [_, 1], large: true, if: fused, in_place: [x, residual]}
  eps:          {scalar: f32, default: 1e-6, min: 0}
  stream:       stream
