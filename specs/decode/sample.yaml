# Draws a token from softmax(logits / temperature) for each row, or at 0 takes the greatest.
name: sample
entry: sampling.py:sample
targets: sm_90a
matrix:
  dtype: [f32, bf16, f16]
dims:
  m: {max: 65535}
  n: {max: 2**24}
  pitch: {multiple_of: 1}
args:
  logits:       {input: dtype, shape: [m, n], strides: [pitch, 1], align: bits(dtype) // 8, large: true}
  temperatures: {input: f32, shape: [m], align: 4}
  seeds:        {input: i64, shape: [m]}
  lengths:      {inout: i32, shape: [m]}
  tokens:       {output: i32, shape: [m]}
  advance:      {scalar: i32, default: 0, min: 0, max: 1}
  gpu:
    struct: clusters.py:Gpu
    fields:
      sms: {scalar: i32, value: sm_count}
      largest_cluster:
        scalar: i32
        value: >-
          16 if active_clusters(16) > 0 else 8 if active_clusters(8) > 0
          else 4 if active_clusters(4) > 0 else 2 if active_clusters(2) > 0 else 1
  stream: stream
