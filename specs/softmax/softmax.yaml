# out = softmax(x) along each row.
name: softmax
entry: kernel.py:Softmax
targets: [sm_80, sm_90a, sm_100f, sm_120f]
matrix:
  dtype: [bf16, f16, f32]
  # 0 is the general variant, which takes any width.
  width: [256, 512, 768, 1024, 2048, 4096, 8192, 16384, 32000, 32768, 65536, 128256, 131072,
          151936, 262144, 0]
tune:
  # The first that takes a call is the fastest.
  form: [packed, narrow, wide, odd, unaligned, one_block]
  few_rows: [true, false]   # up to 16, which are faster in larger blocks
where:
  - form != 'one_block' or sm >= 90   # before that, no form has a cluster
  - form != 'packed' or sm >= 90      # for the copy engine
  - width == 0 or form == ('narrow' if width <= narrow_limit else 'wide')
  - width <= wide_limit
  - not few_rows or (dtype != f32 and width >= 151936 and like_h100)
default_build:
  - width == 0 or (width in [32000, 128256, 151936, 262144] and sm == 90)
  # Later forms take the rows of those that are left out.
  - form not in ['packed', 'odd'] or sm == 90
  - form != 'unaligned' or sm < 100
let:
  unit: 128 // bits(dtype) if form in ['narrow', 'wide'] else 1
  bytes: 16 if form == 'packed' else unit * bits(dtype) // 8
  narrow_limit: 2**17 // bits(dtype)
  like_h100: 90 <= sm < 120   # in its clusters and shared memory
  # What a cluster holds.
  wide_limit: 2**30 if sm < 90 else (2**24 if like_h100 else 2**22) // bits(dtype)
  slots: ceil_div(width // unit, 16 * 256)   # that hold a row in the largest cluster's registers
  widest: >-
    255 if form == 'packed' else narrow_limit if form in ['narrow', 'odd']
    else wide_limit if form == 'wide' else 2**30
init:
  form: form
  # As measured best on an H100. A chunk that waits in shared memory is exponentiated twice, so
  # most shapes have one chunk.
  wide_block: >-
    null if width == 0 else [256, 4, 1] if not like_h100
    else ([608, 2, 1] if width == 151936 else [512, 4, 1]) if few_rows
    else [256, 2 if slots == 1 else max(slots, 4), 1] if slots <= 8
    else [512, 5, 1] if width == 151936 else [256, 8, 3]
  # 64 exponentials for each thread would leave registers for two blocks on an SM, not three.
  keeps: dtype == f32 or slots < 8 or few_rows or not like_h100
dims:
  m: {leading: true, max: 16 if few_rows else 2**31 - 1024}
  n:
    multiple_of: unit
    max: widest
  x_pitch: {multiple_of: unit}
  out_pitch: {multiple_of: unit}
x-rows: &rows
  shape: [m, width if width else n]
  align: bytes
  large: true
args:
  x:      {input: dtype, strides: [x_pitch, 1], <<: *rows}
  out:    {output: dtype, strides: [out_pitch, 1], <<: *rows, in_place: [x]}
  stream: stream
when:
  - form != 'packed' or x_pitch == out_pitch == n
  # Other forms are faster for fewer rows, and for those that fill their lanes.
  - form != 'packed' or (m >= 16384 and n * bits(dtype) % 2048 != 0)
