# out = layernorm(x + residual) * weight + bias. The sum is normalised as stored in residual_out.
name: layernorm
entry: kernel.py:LayerNorm
targets: [sm_80, sm_90a, sm_100f, sm_120f]
matrix:
  dtype: [bf16, f16, f32]
  weight_dtype: [bf16, f16, f32]   # and the bias's
  # 0 is the general variant, which takes any width.
  hidden: [256, 512, 768, 1024, 2048, 3072, 4096, 5120, 7168, 8192, 12288, 16384, 32768, 65536,
           131072, 262144, 0]
  biased: [false, true]
  fused: [false, true]
  early_weight: [false, true]   # true reads weight and bias before the PDL wait
defaults:
  early_weight: false
tune:
  few_rows: [true, false]   # up to 16, which are faster in larger blocks
  # The first that takes a call is the fastest.
  form: [packed_vectors, packed, narrow, wide, odd, unaligned, one_block]
where:
  - weight_dtype == dtype or (weight_dtype == f32 and hidden == 0)
  - form != 'one_block' or sm >= 90   # before that, no form has a cluster
  - not packed or sm >= 90            # for the copy engine
  - form != 'packed_vectors' or (dtype != f32 and not fused)   # Instructions limit only these.
  - hidden == 0 or form == ('narrow' if hidden <= narrow_limit else 'wide')
  - not early_weight or hidden == 0 or form == 'narrow'
  - hidden <= wide_limit
  - not few_rows or (hidden == 2**18 and dtype != f32 and not fused and like_h100)
default_build:
  - hidden == 0
  - not early_weight or sm == 90
  # Later forms take the rows of those that are left out.
  - not (packed or form == 'odd') or (sm == 90 and weight_dtype == dtype and not early_weight)
  - form != 'unaligned' or (sm < 100 and not early_weight)
  - weight_dtype == dtype or (sm == 90 and form == 'narrow' and not early_weight)
let:
  packed: form in ['packed_vectors', 'packed']
  unit: 128 // bits(dtype) if form in ['packed_vectors', 'narrow', 'wide'] else 1
  bytes: 16 if packed else unit * bits(dtype) // 8
  narrow_limit: 2**17 // bits(dtype)
  like_h100: 90 <= sm < 120   # in its clusters and shared memory
  # What a cluster holds.
  wide_limit: 2**30 if sm < 90 else (2**24 if like_h100 else 2**22) // bits(dtype)
  # Two shifted columns take many registers, so `odd` has half the width and `packed` takes more.
  widest: >-
    1280 if form == 'packed_vectors' else 1023 if packed else narrow_limit if form == 'narrow'
    else narrow_limit // 2 if form == 'odd' else wide_limit if form == 'wide' else 2**30
init:
  early_weight: early_weight
  form: "'packed' if packed else form"
  # As measured best on an H200, whose memory outruns a block's instructions sooner.
  turns: 4 if fused or dtype == f32 else 6
  packed_chunks: null if fused else 7 if dtype == f32 else 9
  fewest_lanes: 8 if fused else 4
  # As measured best on an H100, where that is not the library's own choice.
  wide_block: >-
    null if not like_h100
    else [512 if few_rows else 256, 2, 1] if hidden == 2**18 and (dtype == f32 or not fused)
    else [256, 2, 3] if hidden == 0 and form == 'wide' and dtype == f32 and not fused
    else [128, 2, 4] if form == 'unaligned' and dtype != f32
    else null if fused or dtype == f32 or hidden < (2**15 if dtype == f16 else 2**16)
    else [128, 4, 2]
dims:
  m: {leading: true, max: 16 if few_rows else 2**31 - 1024}
  n:
    multiple_of: unit
    max: widest
  x_pitch: &pitch {multiple_of: unit}
  out_pitch: *pitch
  residual_pitch: *pitch
  residual_out_pitch: *pitch
x-rows: &rows {shape: [m, &width hidden if hidden else n], align: bytes, large: true}
x-column: &column {input: weight_dtype, shape: [*width], align: "max(bytes, bits(weight_dtype) // 8)"}
# In every form an element is read before anything is written in its place.
args:
  x:            {input: dtype, strides: [x_pitch, 1], <<: *rows}
  weight:       *column
  out:          {output: dtype, strides: [out_pitch, 1], <<: *rows, in_place: &inputs [x, residual]}
  bias:         {<<: *column, if: biased}
  residual:     {input: dtype, strides: [residual_pitch, 1], <<: *rows, if: fused}
  residual_out: {output: dtype, strides: [residual_out_pitch, 1], <<: *rows, if: fused, in_place: *inputs}
  eps:          {scalar: f32, default: 1e-5, min: 0}
  stream:       stream
when:
  - not packed or x_pitch == out_pitch == n
  - not packed or not fused or residual_pitch == residual_out_pitch == n
  # Other forms are faster for fewer rows, and for those that fill their lanes.
  - not packed or m >= 16384
  - form != 'packed' or n * bits(dtype) % 2048 != 0
  - form != 'packed_vectors' or n not in [128, 256, 512, 896, 1024]
  # Longer rows are packed only at the widths at which that measured faster.
  - form != 'packed' or dtype == f32 or n < 264 or n % 2 == 0
  - form != 'packed' or dtype != f32 or n < (256 if fused else 640) or (n < 768 and n % 4 != 0)
