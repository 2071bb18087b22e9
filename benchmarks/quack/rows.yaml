# The peers of benchmarks/kernels.py: quack-kernels 0.6.5, set up as its own wrappers do.
name: rmsnorm
entry: quack.rmsnorm:RMSNorm
targets: sm_90a
matrix:
  dtype: [bf16, f16, f32]
  n: [256, 512, 768, 1024, 2048, 3072, 4096, 5120, 7168, 8192, 12288, 16384, 32768, 65536, 131072, 262144]
  fused: [false, true]
where: not (fused and dtype == f32 and n >= 32768)   # quack would need too much shared memory
init: {dtype: dtype, N: n}
dims: {m: {}}
args:
  x:            {input: dtype, shape: [m, n], strides: [_, 1], param: mX}
  weight:       {input: dtype, shape: [n], param: mW}
  out:          {output: dtype, shape: [m, n], strides: [_, 1], param: mO}
  residual:     {input: dtype, shape: [m, n], strides: [_, 1], if: fused, param: mRes}
  residual_out: {output: dtype, shape: [m, n], strides: [_, 1], if: fused, param: mResO}
  eps:          {scalar: f32, default: 1e-6}
  mB:           none
  mRstd:        none
  mMean:        none
  stream:       stream
---
name: layernorm
entry: quack.rmsnorm:RMSNorm
targets: sm_90a
matrix:
  dtype: [bf16, f16, f32]
  n: [256, 512, 768, 1024, 2048, 3072, 4096, 5120, 7168, 8192, 12288, 16384, 32768, 65536, 131072, 262144]
  fused: [false, true]
where: not (fused and dtype == f32 and n >= 65536)
init: {dtype: dtype, N: n, is_layernorm: true}
dims: {m: {}}
args:
  x:            {input: dtype, shape: [m, n], strides: [_, 1], param: mX}
  weight:       {input: dtype, shape: [n], param: mW}
  out:          {output: dtype, shape: [m, n], strides: [_, 1], param: mO}
  bias:         {input: dtype, shape: [n], param: mB}
  residual:     {input: dtype, shape: [m, n], strides: [_, 1], if: fused, param: mRes}
  residual_out: {output: dtype, shape: [m, n], strides: [_, 1], if: fused, param: mResO}
  eps:          {scalar: f32, default: 1e-5}
  mRstd:        none
  mMean:        none
  stream:       stream
---
name: softmax
entry: quack.softmax:Softmax
targets: sm_90a
matrix:
  dtype: [bf16, f16, f32]
  n: [256, 512, 768, 1024, 2048, 4096, 8192, 16384, 32000, 32768, 65536, 128256, 131072, 151936, 262144]
init: {dtype: dtype, N: n}
dims: {m: {}}
args:
  x:      {input: dtype, shape: [m, n], strides: [_, 1], param: mX}
  out:    {output: dtype, shape: [m, n], strides: [_, 1], param: mO}
  stream: stream
---
name: cross_entropy
entry: quack.cross_entropy:CrossEntropy
targets: sm_90a
matrix:
  dtype: [bf16, f16, f32]
  n: [256, 512, 768, 1024, 2048, 4096, 8192, 16384, 32000, 32768, 65536, 128256, 131072, 151936, 262144]
init: {dtype: dtype, N: n}
dims: {m: {}}
args:
  logits:       {input: dtype, shape: [m, n], strides: [_, 1], param: mX}
  labels:       {input: i64, shape: [m], param: mTarget}
  loss:         {output: f32, shape: [m], align: 4, param: mLoss}
  ignore_index: {scalar: i32, default: -100}
  mLSE:         none
  mdX:          none
  mTargetLogit: none
  mWeight:      none
  stream:       stream
