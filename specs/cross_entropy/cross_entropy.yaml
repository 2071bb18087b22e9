# loss = logsumexp(logits) - logits[label] for each row.
name: cross_entropy
entry: kernel.py:CrossEntropy
targets: [sm_80, sm_90a, sm_100a]
matrix:
  dtype: [bf16, f16, f32]
  # 0 is the general variant, which takes any width.
  width: [256, 512, 768, 1024, 2048, 4096, 8192, 16384, 32000, 32768, 65536, 128256, 131072,
          151936, 262144, 0]
  with_lse: [false, true]
tune:
  aligned: [true, false]        # false takes rows that are no whole 16-byte units
where: aligned or width == 0
default_build: width == 0
let:
  unit: 128 // bits(dtype) if aligned else 1
init:
  aligned: aligned
dims:
  m: {max: 2**31 - 1024}
  n: {multiple_of: unit, max: 2**30}
  pitch: {multiple_of: unit}
args:
  logits:
    input: dtype
    shape: [m, width if width else n]
    strides: [pitch, 1]
    align: unit * bits(dtype) // 8
    large: true
  labels:       {input: i64, shape: [m]}
  loss:         {output: f32, shape: [m], align: 4}
  lse:          {output: f32, shape: [m], align: 4, if: with_lse}
  ignore_index: {scalar: i64, default: -100}
  stream:       stream
