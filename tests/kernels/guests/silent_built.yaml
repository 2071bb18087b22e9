name: python_types
entry: silent.py:python_types
targets: sm_90a
args:
  out: {output: f32, shape: [1]}
  eps: {scalar: f32}
  count: {scalar: i32}
  flag: {scalar: bool}
  stream: stream
when: 1e-6 <= eps <= 0.1
