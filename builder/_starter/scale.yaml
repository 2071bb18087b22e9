# Build:  cubinet build THIS_FOLDER
# Call:   runtime.load("artifacts")["scale"](x, out, alpha=2.0)
name: scale
entry: kernel.py:Scale
targets: [sm_80, sm_90a]
matrix:                 # one variant for each value; the call's dtype picks among them
  dtype: [f32, bf16]
init:                   # Scale(pdl=...)
  pdl: sm >= 90
dims:                   # sizes known only at run time
  n: {}
args:                   # in the caller's order
  x:      {input: dtype, shape: [n]}
  out:    {output: dtype, shape: [n], in_place: [x]}   # it may be x itself
  alpha:  {scalar: f32, default: 1.0}
  stream: stream
