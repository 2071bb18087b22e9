# out = table[tokens]. A token outside the table gives zeros.
name: embedding
entry: embedding.py:embedding
targets: sm_90a
matrix:
  dtype: [bf16, f16]
dims:
  m: {leading: true}
  vocabulary: {}
  n: {multiple_of: 8, max: 2**24}
args:
  tokens: {input: i32, shape: [m]}
  table:  {input: dtype, shape: [vocabulary, n], strides: [_, 1], large: true}
  out:    {output: dtype, shape: [m, n], strides: [_, 1], large: true}
  stream: stream
