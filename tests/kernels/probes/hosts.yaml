name: control
entry: hosts.py:control
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
  n: {scalar: i32, min: 0}
  divisor: {scalar: i32, default: 1}
  stream: stream
---
name: floats
entry: hosts.py:floats
targets: sm_90a
args:
  out: {output: f32, shape: [4]}
  x: {scalar: f32}
  n: {scalar: i32}
---
name: geometry
entry: hosts.py:geometry
targets: sm_90a
args:
  out: {output: i32, shape: [5]}
  x: {scalar: i32}
  y: {scalar: i32, default: 1}
  threads: {scalar: i32, default: 32}
  cluster: {scalar: i32, default: 1}
  shared: {scalar: i32, default: 0}
  stream: stream
---
name: cooperative
entry: hosts.py:cooperative
targets: sm_90a
args:
  out: {inout: i32, shape: [1]}
  blocks: {scalar: i32}
  stream: stream
---
name: asserting
entry: hosts.py:asserting
targets: sm_90a
options: --enable-assertions
args:
  out: {inout: i32, shape: [1]}
  n: {scalar: i32}
  stream: stream
---
name: encoded_tma
entry: hosts.py:encoded_tma
targets: [sm_90a, sm_100a]
dims:
  m: {}
  n: {}
  pitch: {multiple_of: 1}
args:
  src: {input: f32, shape: [m, n], strides: [pitch, 1]}
  out: {output: f32, shape: [8, 16]}
  row: {scalar: i32, default: 0}
  stream: stream
---
name: long_grid
entry: hosts.py:long_grid
targets: sm_90a
dims:
  m: {bits: 64}
args:
  out: {inout: i32, shape: [1]}
  rows: {input: i8, shape: [m], strides: [_], large: true}
  more: {scalar: i64, default: 0}
  stream: stream
