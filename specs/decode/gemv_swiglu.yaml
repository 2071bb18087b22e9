# out = silu(x @ gate.T) * (x @ up.T), for up to four rows x, which are a or rmsnorm(a).
name: gemv_swiglu
entry: gemv.kernel:Gemv
import_roots: [../gemm]
targets: sm_90a
matrix:
  dtype: [bf16, f16]
  normed: [false, true]
  early_weight: [false, true]   # true reads both weights before the PDL wait
defaults:
  early_weight: false
init: {early_weight: early_weight, gated: true}
dims:
  m: {leading: true, max: 4}
  both: {multiple_of: 16, max: 2**22}
  k: {multiple_of: 64, max: 2**15}
args:
  a:           {input: dtype, shape: [m, k], strides: [_, 1], large: true}
  b:           {input: dtype, shape: [both, k], strides: [_, 1], large: true}
  out:         {output: dtype, shape: [m, both // 2], strides: [_, 1], large: true}
  residual:    none
  norm_weight: {input: dtype, shape: [k], if: normed}
  eps:         {scalar: f32, default: 1e-6, min: 0}
  sms:         {scalar: i32, value: sm_count}
  stream:      stream
when:
  - m * k <= 49152   # Each block holds all of a.
