name: scale
entry: kernel.py:Affine
targets: [sm_80, sm_90a]
matrix: {dtype: [f32, bf16]}
tune: {threads: [256, 128]}
init: {threads: threads}
dims: {n: {}}
args:
  x:      {input: dtype, shape: [n]}
  out:    {output: dtype, shape: [n]}
  alpha:  {scalar: f32, default: 1.0}
  stream: stream
when: threads == 128 or n <= 4096
