name: gathered_product
entry: arithmetic.py:gathered_product
targets: sm_90a
matrix:
  by_rows: [true, false]
  wide: [true, false]
  sums: [bf16, f32]
dims: {m: {multiple_of: 8}, n: {multiple_of: 8}, count: {}}
args:
  a:       {input: bf16, shape: [m, n], strides: [n if by_rows else 1, 1 if by_rows else m]}
  indices: {input: i32, shape: [count]}
  b:       {input: bf16, shape: [16, 64]}
  c:       {inout: sums, shape: [64, 16]}
  picked:  {output: bf16, shape: [64, 64]}
  by_rows: {const: by_rows}
  wide:    {const: wide}
  stream: stream
---
name: reduce
entry: arithmetic.py:reduce
targets: sm_90a
matrix:
  kind: [SUM, MAX, MOMENTS, LOG_SUM_EXP]
  size: [[1, 56], [8, 56], [4, 112], [2, 129], [5, 180], [16, 256], [3, 96]]
args:
  values: {input: f32, shape: ["size[0]", "size[1]"]}
  out:    {output: f32, shape: ["size[0]", "size[1]", 2, 3]}
  kind:   {const: kind}
  stream: stream
