name: from_environment
entry: signatures.py:from_environment
targets: sm_90a
matrix: {tile: [64, 96]}
env: {GUEST_TILE: {value: tile}}
options: {value: "'--generate-line-info' if tile == 96 else ''"}
args:
  out: {output: i64, shape: [32]}
---
name: carved
entry: hosts.py:carved
targets: sm_90a
matrix:
  percent: [null, 25]
  blocks: [1, 4]
args:
  out: {inout: i32, shape: [4]}
  percent: {const: percent}
  blocks: {const: blocks}
---
name: sized_for_a_gpu
entry: hosts.py:asking
targets: sm_90a
device: {sm_count: 114}
args:
  out: {inout: i32, shape: [4]}
  question: {const: {text: hardware_info}}
