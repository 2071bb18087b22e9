# loss = logsumexp(logits) - logits[label] for each row.
name: cross_entropy
entry: kernel.py:CrossEntropy
targets: [sm_80, sm_90a, sm_100f, sm_120f]
matrix:
  dtype: [bf16, f16, f32]
  # 0 is the general variant, which takes any width.
  width: [256, 512, 768, 1024, 2048, 4096, 8192, 16384, 32000, 32768, 65536, 128256, 131072,
          151936, 262144, 0]
  with_lse: [false, true]
tune:
  # The first that takes a call is the fastest.
  form: [packed, narrow, wide, odd, unaligned, one_block]
  few_rows: [true, false]   # up to 128, which are faster in more blocks
where:
  - form != 'one_block' or sm >= 90   # before that, no form has a cluster
  - form != 'packed' or sm >= 90      # for the copy engine
  - width == 0 or form == ('narrow' if width <= narrow_limit else 'wide')
  - not few_rows or (32000 <= width <= 65536 and sm >= 90)
default_build:
  - width == 0 or (width in [32000, 128256, 151936, 262144] and sm == 90 and not with_lse)
  # Later forms take the rows of those that are left out.
  - form not in ['packed', 'odd'] or sm == 90
  - form != 'unaligned' or sm < 100
let:
  unit: 128 // bits(dtype) if form in ['narrow', 'wide'] else 1
  bytes: 16 if form == 'packed' else unit * bits(dtype) // 8
  narrow_limit: 2**17 // bits(dtype)
  widest: >-
    255 if form == 'packed' else narrow_limit if form in ['narrow', 'odd']
    else 2**30
init:
  form: form
  # Half the threads have twice the vectors each, so a block reads enough to pay its launch. Rows of
  # up to 2 KiB share a block either way.
  threads: 256 if form not in ['narrow', 'odd'] or 0 < width * bits(dtype) <= 2**14 else 128
  # As measured best on an H100.
  wide_block: >-
    null if width == 0 or sm < 90
    else ([512, 5, 1] if dtype == f32 else [128, 5, 1]) if width == 151936
    else [256, 8, 1] if 32000 <= width <= 65536 and not few_rows
    else [256, 4, 1] if dtype == f32 or width <= 65536
    else [256 if dtype == f16 and width == 262144 else 128, 8, 1]
dims:
  m: {leading: true, max: 128 if few_rows else 2**31 - 1024}
  n:
    multiple_of: unit
    max: widest
  pitch: {multiple_of: unit}
args:
  logits:
    input: dtype
    shape: [m, width if width else n]
    strides: [pitch, 1]
    align: bytes
    large: true
  labels:       {input: i64, shape: [m]}
  loss:         {output: f32, shape: [m], align: 4}
  lse:          {output: f32, shape: [m], align: 4, if: with_lse}
  ignore_index: {scalar: i64, default: -100}
  stream:       stream
when:
  - form != 'packed' or pitch == n
  # Other forms are faster for fewer rows, and for those that fill their lanes.
  - form != 'packed' or (m >= 16384 and n * bits(dtype) % 2048 != 0)
