name: copy_words
entry: signals.py:copy_words
targets: [sm_90a, sm_100a]
matrix:
  count: [1, 2, 4]
  multicast: [false, true]
args:
  src: {input: i32, shape: [128 * count], align: 16}
  dst: {output: i32, shape: [3, 128 * count], align: 16}
  count: {const: count}
  multicast: {const: multicast}
  stream: stream
---
name: inspect_fragments
entry: signals.py:inspect_fragments
targets: sm_90a
dims: {n: {multiple_of: 128}}
args:
  src:     {input: bf16, shape: [n, 8]}
  cleaned: {output: bf16, shape: [n, 8]}
  ready:   {output: i32, shape: [n, 2]}
  wide:    {output: f32, shape: [n, 8]}
  stream: stream
---
name: rotate_words
entry: signals.py:rotate_words
targets: sm_90a
matrix: {count: [1, 2, 4]}
args:
  src: {input: i32, shape: [5, 128, count], align: 16}
  dst: {output: i32, shape: [5, 128, count], align: 16}
  stream: stream
---
name: store_and_signal
entry: signals.py:store_and_signal
targets: sm_90a
matrix: {transport: [peers, multicast]}
args:
  table: {input: i64, shape: [3]}
  link:
    struct: builder.device.epochs:Link
    fields:
      state:   {inout: i32, shape: [4], align: 16}
      alarm:   {pointer: i32, nullable: true}
      timeout: {scalar: i64, default: 0}
      rank:    {scalar: i32, default: 0}
  blocks: {scalar: i32, min: 1}
  transport: {const: transport}
  stream: stream
