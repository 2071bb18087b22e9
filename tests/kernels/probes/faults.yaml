name: race
entry: faults.py:race
targets: sm_90a
args:
  out: {output: i32, shape: [64]}
  stream: stream
---
name: outside_mask
entry: faults.py:outside_mask
targets: sm_90a
args:
  out: {output: i32, shape: [32]}
  lanes: {scalar: i32, default: 16, min: 1, max: 31}
  stream: stream
