# out = rmsnorm(x + residual) * weight. The sum is normalised as it is stored in residual_out.
name: rmsnorm
entry: kernel.py:RMSNorm
targets: [sm_80, sm_90a, sm_100f, sm_120f]
matrix:
  dtype: [bf16, f16, f32]
  weight_dtype: [bf16, f16, f32]
  # 0 is the general variant, which takes any width.
  hidden: [256, 512, 768, 1024, 2048, 3072, 4096, 5120, 7168, 8192, 12288, 16384, 32768, 65536,
           131072, 262144, 0]
  fused: [false, true]
  heads: [false, true]          # true takes rows that two strides reach, as q's in a fused qkv
  early_weight: [false, true]   # true reads weight before the PDL wait: no running kernel may write it
defaults:
  early_weight: false
tune:
  form: [narrow, wide, unaligned, one_block]   # the first that takes a call is the fastest
  threads: [256, 128]
where:
  - weight_dtype == dtype or (weight_dtype == f32 and hidden == 0)
  - not heads or (hidden == 0 and form == 'narrow' and not fused)
  - form != 'one_block' or sm >= 90   # before that, no form has a cluster
  - hidden == 0 or form == ('narrow' if hidden <= narrow_limit else 'wide')
  - not early_weight or hidden == 0 or form == 'narrow'
  - hidden <= wide_limit
  - threads == 256 or 2048 <= hidden <= narrow_limit
default_build:
  - hidden == 0 or (hidden in [2048, 4096, 5120, 7168, 8192] and dtype != f32 and sm == 90)
  - not early_weight or sm == 90 or (sm == 100 and form == 'narrow')
  - form != 'unaligned' or sm < 100   # one_block takes its rows
  - not early_weight or (weight_dtype == dtype and not heads)
  - weight_dtype == dtype or form == 'narrow' or (sm == 90 and form != 'unaligned')
  - not heads or sm == 90 or (weight_dtype == dtype and dtype != f32)
let:
  unit: 128 // bits(dtype) if form in ['narrow', 'wide'] else 1
  narrow_limit: 2**17 // bits(dtype)
  like_h100: 90 <= sm < 120   # in its clusters and shared memory
  # What a cluster holds.
  wide_limit: 2**30 if sm < 90 else (2**24 if like_h100 else 2**22) // bits(dtype)
  bytes: unit * bits(dtype) // 8
init:
  threads: threads
  early_weight: early_weight
  form: form
  # As measured best on an H100, where that is not the library's own choice.
  wide_block: >-
    null if fused or hidden != 2**18 or not like_h100
    else [384, 6, 1] if dtype == f32 else [128, 4, 1]
dims:
  m: {leading: true, max: 2**31 - 1024}
  h: {leading: true}
  n:
    multiple_of: unit
    max: narrow_limit if form == 'narrow' else wide_limit if form == 'wide' else 2**30
  x_pitch: &pitch {multiple_of: unit}
  x_token_pitch: *pitch
  out_pitch: *pitch
  out_token_pitch: *pitch
  residual_pitch: *pitch
  residual_out_pitch: *pitch
x-rows: &rows
  shape: "[m, h, n] if heads else [m, hidden if hidden else n]"
  align: bytes
  large: true
# In every form an element has one thread, which reads it before it writes there.
args:
  x:
    <<: *rows
    input: dtype
    strides: "[x_token_pitch, x_pitch, 1] if heads else [x_pitch, 1]"
  weight:
    input: weight_dtype
    shape: [hidden if hidden else n]
    align: max(bytes, bits(weight_dtype) // 8)
  out:
    <<: *rows
    output: dtype
    strides: "[out_token_pitch, out_pitch, 1] if heads else [out_pitch, 1]"
    in_place: &inputs [x, residual]
  residual:     {input: dtype, strides: [residual_pitch, 1], <<: *rows, if: fused}
  residual_out: {output: dtype, strides: [residual_out_pitch, 1], <<: *rows, if: fused, in_place: *inputs}
  eps:          {scalar: f32, default: 1e-6, min: 0}
  stream:       stream
