# quack-kernels 0.6.5. `rstd` carries each row's 1 / rms from the forward to the backward.
name: rmsnorm
entry: quack.rmsnorm:RMSNorm
targets: sm_90a
matrix:
  dtype: [bf16]
  hidden: [760, 4096]
  training: [false, true]
init: {dtype: dtype, N: hidden}
dims:
  m: {}
args:
  x:      {input: dtype, shape: [m, hidden], strides: [_, 1], param: mX}
  weight: {input: f32, shape: [hidden], param: mW}
  out:    {output: dtype, shape: [m, hidden], strides: [_, 1], param: mO, in_place: [x]}
  rstd:   {output: f32, shape: [m], align: 4, if: training, param: mRstd}
  eps:    {scalar: f32, default: 1e-6}
  mB:     none
  mRes:   none
  mResO:  none
  mMean:  none
  stream: stream
---
# One block is launched for each row of `dweight_parts`, and the caller sums those rows.
name: rmsnorm_backward
entry: quack.rmsnorm:RMSNormBackward
targets: sm_90a
matrix:
  dtype: [bf16]
  hidden: [760, 4096]
init: {dtype: dtype, N: hidden}
dims:
  m: {}
  parts: {}
args:
  x:             {input: dtype, shape: [m, hidden], strides: [_, 1], param: mX}
  weight:        {input: f32, shape: [hidden], param: mW}
  dout:          {input: dtype, shape: [m, hidden], strides: [_, 1], param: mdO}
  rstd:          {input: f32, shape: [m], align: 4, param: mRstd}
  dx:            {output: dtype, shape: [m, hidden], strides: [_, 1], param: mdX}
  dweight_parts: {output: f32, shape: [parts, hidden], strides: [_, 1], param: mdW}
  blocks:        {scalar: i32, value: parts, param: sm_count}
  mdResO:        none
  mMean:         none
  mdRes:         none
  mdB:           none
  stream:        stream
