# quack-kernels 0.6.5. Given `dlogits`, the same launch also writes the gradient.
name: cross_entropy
entry: quack.cross_entropy:CrossEntropy
targets: sm_90a
matrix:
  dtype: [bf16]
  classes: [32000]
  gradient: [false, true]
init: {dtype: dtype, N: classes, online_softmax: not gradient}
dims:
  m: {}
args:
  logits:       {input: dtype, shape: [m, classes], strides: [_, 1], param: mX}
  labels:       {input: i64, shape: [m], param: mTarget}
  loss:         {output: f32, shape: [m], align: 4, param: mLoss}
  lse:          {output: f32, shape: [m], align: 4, param: mLSE}
  dlogits:      {output: dtype, shape: [m, classes], strides: [_, 1], if: gradient, param: mdX, in_place: [logits]}
  ignore_index: {scalar: i32, default: -100}
  mTargetLogit: none
  mWeight:      none
  stream:       stream
