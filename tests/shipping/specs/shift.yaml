# Callers must select the offset. A 10.0 GPU runs both targets, and a 10.3 only the first.
name: shift
entry: kernel.py:Affine
targets: [sm_100, sm_100a]
matrix: {offset: [1, 2]}
init: {offset: offset}
dims: {n: {}}
args:
  x:      {input: f32, shape: [n]}
  out:    {output: f32, shape: [n]}
  alpha:  {scalar: f32, default: 1.0}
  stream: stream
