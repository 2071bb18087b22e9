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
  few_rows: [true, false]   # which are faster in blocks of another size
  # The first that takes a call is the fastest.
  form: [packed, narrow, wide, odd, unaligned, one_block]
  threads: [256, 128]
where:
  - weight_dtype == dtype or (weight_dtype == f32 and hidden == 0)
  - not heads or (hidden == 0 and form == 'narrow' and not fused)
  - form != 'one_block' or sm >= 90   # before that, no form has a cluster
  - form != 'packed' or sm >= 90      # for the copy engine
  - hidden == 0 or form == ('narrow' if hidden <= narrow_limit else 'wide')
  - not early_weight or hidden == 0 or form == 'narrow'
  - hidden <= wide_limit
  - threads == 256 or 2048 <= hidden <= narrow_limit
  - not few_rows or (hidden == 2**18 and not fused and like_h100)
default_build:
  - hidden == 0 or (hidden in [2048, 4096, 5120, 7168, 8192] and dtype != f32 and sm == 90)
  - threads == 256 or (dtype == bf16 and not early_weight)
  - not early_weight or sm == 90 or (sm == 100 and form == 'narrow')
  # Later forms take the rows of those that are left out.
  - form not in ['packed', 'odd'] or (sm == 90 and weight_dtype == dtype and not early_weight)
  - form != 'unaligned' or (sm < 100 and not early_weight)
  - not early_weight or (weight_dtype == dtype and not heads)
  - weight_dtype == dtype or form == 'narrow' or (sm == 90 and form != 'unaligned')
  - not heads or sm == 90 or (weight_dtype == dtype and dtype != f32)
let:
  unit: 128 // bits(dtype) if form in ['narrow', 'wide'] else 1
  bytes: 16 if form == 'packed' else unit * bits(dtype) // 8
  narrow_limit: 2**17 // bits(dtype)
  like_h100: 90 <= sm < 120   # in its clusters and shared memory
  # What a cluster holds.
  wide_limit: 2**30 if sm < 90 else (2**24 if like_h100 else 2**22) // bits(dtype)
  widest: >-
    (255 if dtype == f32 else 527) if form == 'packed'
    else narrow_limit if form in ['narrow', 'odd'] else wide_limit if form == 'wide' else 2**30
init:
  threads: threads
  early_weight: early_weight
  form: form
  fewest_lanes: 8 if fused else 4   # as measured best on an H200
  # As measured best on an H100, where that is not the library's own choice.
  wide_block: >-
    null if fused or hidden < 2**17 or not like_h100
    else (null if dtype == f32 else [128, 4, 2]) if hidden == 2**17
    else [512, 4, 4 if dtype == f32 else 1] if few_rows
    else [384, 6, 1] if dtype == f32 else [128, 4, 1]
dims:
  # In f32 a row takes 16 SMs. An H100 has seven such groups, so eight rows get smaller ones.
  m:
    leading: true
    min: 8 if few_rows and dtype == f32 else 1
    max: (8 if dtype == f32 else 16) if few_rows else 2**31 - 1024
  h: {leading: true}
  n:
    multiple_of: unit
    max: widest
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
# In every form an element is read before anything is written in its place.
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
when:
  - form != 'packed' or x_pitch == out_pitch == n
  - form != 'packed' or not fused or residual_pitch == residual_out_pitch == n
  # Other forms are faster for fewer rows, and for those that fill their lanes.
  - form != 'packed' or (m >= 16384 and n * bits(dtype) % 2048 != 0)
  # Rows of an odd width move through shared memory one element at a time.
  - form != 'packed' or n % 2 == 0 or n < (264 if fused else 256)
