name: late_copy
entry: pdl.py:late_copy
targets: sm_90a
dims: {n: {}}
args:
  src: {input: i32, shape: [n]}
  dst: {output: i32, shape: [n]}
  nanoseconds: {scalar: i64, default: 3000000, min: 0, max: 5000000000}
  stream: stream
---
name: prompt_copy
entry: pdl.py:prompt_copy
targets: sm_90a
matrix: {waits: [true, false]}
pdl_without_wait: not waits
dims: {n: {}}
args:
  src: {input: i32, shape: [n]}
  dst: {output: i32, shape: [n]}
  waits: {const: waits}
  stream: stream
---
name: spin
entry: pdl.py:spin
targets: sm_90a
args:
  flag: {inout: i32, shape: [1]}
  seen: {output: i32, shape: [1]}
  nanoseconds: {scalar: i64, min: 0, max: 5000000000}
  stream: stream
