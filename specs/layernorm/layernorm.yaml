# out = layernorm(x + residual) * weight + bias. The sum is normalised as stored in residual_out.
name: layernorm
entry: kernel.py:LayerNorm
targets: [sm_80, sm_90a, sm_100a]
matrix:
  dtype: [bf16, f16, f32]
  # 0 is the general variant, which takes any width.
  hidden: [256, 512, 768, 1024, 2048, 3072, 4096, 5120, 7168, 8192, 12288, 16384, 32768, 65536,
           131072, 262144, 0]
  biased: [false, true]
  fused: [false, true]
  early_weight: [false, true]   # true reads weight and bias before the PDL wait
defaults:
  early_weight: false
tune:
  aligned: [true, false]        # false takes rows that are no whole 16-byte units
where: aligned or hidden == 0
default_build: hidden == 0
let:
  unit: 128 // bits(dtype) if aligned else 1
  bytes: unit * bits(dtype) // 8
init:
  early_weight: early_weight
  aligned: aligned
dims:
  m: {max: 2**31 - 1024}
  n: {multiple_of: unit, max: 2**30}
  x_pitch: &pitch {multiple_of: unit}
  out_pitch: *pitch
  residual_pitch: *pitch
  residual_out_pitch: *pitch
x-rows: &rows {shape: [m, &width hidden if hidden else n], align: bytes, large: true}
args:
  x:            {input: dtype, strides: [x_pitch, 1], <<: *rows}
  weight:       {input: dtype, shape: [*width], align: bytes}
  out:          {output: dtype, strides: [out_pitch, 1], <<: *rows}
  bias:         {input: dtype, shape: [*width], align: bytes, if: biased}
  residual:     {input: dtype, strides: [residual_pitch, 1], <<: *rows, if: fused}
  residual_out: {output: dtype, strides: [residual_out_pitch, 1], <<: *rows, if: fused}
  eps:          {scalar: f32, default: 1e-5, min: 0}
  stream:       stream
