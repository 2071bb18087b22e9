name: derived_field
entry: silent.py:with_struct
targets: sm_90a
args:
  out: {output: f32, shape: [1]}
  sizes: {struct: silent.py:Tiled, fields: {n: {scalar: i32}}}
---
name: derived_flag
entry: silent.py:with_struct
targets: sm_90a
args:
  out: {output: f32, shape: [1]}
  sizes: {struct: silent.py:Flagged, fields: {n: {scalar: i32}}}
---
name: cut_constant
entry: silent.py:typed
targets: sm_90a
matrix: {count: [2.7, 4294967297]}
args:
  out: {output: f32, shape: [1]}
  count: {const: count}
---
name: no_module
entry: nowhere.kernels:entry
targets: sm_90a
args: {}
