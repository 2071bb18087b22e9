name: accumulate
entry: tuning.py:accumulate
targets: sm_90a
tune:
  manner: [wrong, slow, quick]
dims: {n: {}}
args:
  x:      {input: f32, shape: [n]}
  total:  {inout: f32, shape: [n]}
  out:    {output: f32, shape: [n], in_place: [total]}
  scale:  {scalar: f32, default: 2}
  manner: {const: manner}
  stream: stream
---
name: gather
entry: tuning.py:gather
targets: sm_90a
tune:
  delay: [40000, 0]
dims: {rows: {}, n: {}}
args:
  table:   {input: f32, shape: [rows]}
  indices: {input: i32, shape: [n]}
  out:     {output: f32, shape: [n]}
  delay:   {const: delay}
  stream:  stream
---
name: spread-2.0
entry: tuning.py:spread
targets: sm_90a
matrix:
  negate: [false, true]
dims: {n: {}}
args:
  x:      {input: f32, shape: [n]}
  outs:   {output: f32, shape: [n], count: 2}
  shift:  {scalar: i32, default: 10 if negate else 1}
  negate: {const: negate}
  stream: stream
