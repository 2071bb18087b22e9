# out = rmsnorm(x + residual) * weight. The sum is normalised as it is stored in residual_out.
name: rmsnorm
entry: kernel.py:RMSNorm
targets: [sm_80, sm_90a, sm_100a]
matrix:
  dtype: [bf16, f16, f32]
  # 0 is the general variant, which takes any width.
  hidden: [256, 512, 768, 1024, 2048, 3072, 4096, 5120, 7168, 8192, 12288, 16384, 32768, 65536,
           131072, 262144, 0]
  fused: [false, true]
  early_weight: [false, true]   # true reads weight before the PDL wait: no running kernel may write it
defaults:
  early_weight: false
tune:
  aligned: [true, false]        # false takes rows that are no whole 16-byte units
  threads: [256, 128]
where: aligned or hidden == 0
default_build: hidden == 0 or (hidden in [2048, 4096, 5120, 7168, 8192] and dtype != f32 and sm > 80)
let:
  unit: 128 // bits(dtype) if aligned else 1
  bytes: unit * bits(dtype) // 8
init:
  threads: threads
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
  residual:     {input: dtype, strides: [residual_pitch, 1], <<: *rows, if: fused}
  residual_out: {output: dtype, strides: [residual_out_pitch, 1], <<: *rows, if: fused}
  eps:          {scalar: f32, default: 1e-6, min: 0}
  stream:       stream
