name: convert_vector
entry: moves.py:convert_vector
targets: [sm_80, sm_90a]
matrix:
  types: [[f32, bf16], [f16, f32]]
  asynchronous: [false, true]
dims: {n: {multiple_of: 4}}
args:
  src: {input: "types[0]", shape: [n]}
  dst: {output: "types[1]", shape: [n]}
  asynchronous: {const: asynchronous}
  stream: stream
---
name: pad_tile
entry: moves.py:pad_tile
targets: sm_90a
matrix:
  dtype: [bf16, f32]
  columns: [16, 32, 64, 128]
dims: {m: {}, n: {multiple_of: 8}}
args:
  src:  {input: dtype, shape: [m, n], strides: [_, 1]}
  dst:  {output: dtype, shape: [64, columns]}
  wide: {output: f32, shape: [64, columns]}
  stream: stream
---
name: copy_and_add_rows
entry: moves.py:copy_and_add_rows
targets: sm_90a
matrix: {dtype: [bf16, f16, f32]}
dims: {m: {}}
args:
  src:   {input: dtype, shape: [m, 520]}
  dst:   {output: dtype, shape: [m, 520]}
  total: {inout: dtype, shape: [520]}
  stream: stream
---
name: add_run
entry: moves.py:add_run
targets: sm_90a
matrix: {dtype: [bf16, f32]}
dims: {m: {}, n: {multiple_of: 8}, p: {}}
args:
  src:    {input: dtype, shape: [m, n], strides: [_, 1]}
  padded: {output: dtype, shape: [p, n], strides: [_, 1]}
  total:  {inout: dtype, shape: [m, n], strides: [_, 1]}
  start:  {scalar: i32, min: 0}
  stop:   {scalar: i32, min: 0, max: m}
  stream: stream
---
name: gather4
entry: moves.py:gather4
targets: sm_100a
dims: {m: {}}
args:
  src:     {input: bf16, shape: [m, 64]}
  indices: {input: i32, shape: [32], align: 16}
  dst:     {output: bf16, shape: [32, 64]}
  stream: stream
---
name: read_tensor_memory
entry: moves.py:read_tensor_memory
targets: sm_100a
args:
  dst: {output: f32, shape: [128, 64]}
  stream: stream
