# quack-kernels 0.6.5. It spreads the longer rows over a cluster.
name: softmax
entry: quack.softmax:Softmax
targets: sm_90a
matrix:
  dtype: [bf16]
  n: [1000, 32768]
init: {dtype: dtype, N: n}
dims:
  m: {}
args:
  x:      {input: dtype, shape: [m, n], strides: [_, 1], param: mX}
  out:    {output: dtype, shape: [m, n], strides: [_, 1], param: mO, in_place: [x]}
  stream: stream
