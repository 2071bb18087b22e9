name: tensor
entry: signatures.py:one
targets: sm_90a
matrix:
  case: [rank0, fixed, unit_extent, column_major, wide, divisible, broadcast, f8e5m2, f8e8m0, bool]
let:
  dtype: case if case in [f8e5m2, f8e8m0, bool] else f16
dims:
  m: {bits: 64 if case == 'wide' else 32, multiple_of: 8 if case == 'divisible' else 1}
  n: {}
  pitch: {bits: 32, multiple_of: 4}
args:
  out: {output: i64, shape: [32]}
  value:
    input: dtype
    align: 128 if case == 'wide' else 2
    shape: >-
      [] if case == 'rank0' else [3, 5] if case == 'fixed'
      else [1, n] if case == 'unit_extent' else [m, n]
    strides: >-
      [_, 1] if case in ['unit_extent', 'wide'] else [1, pitch] if case == 'column_major'
      else [0, 1] if case == 'broadcast' else null
---
name: constants
entry: signatures.py:constants
targets: sm_90a
args:
  out: {output: i64, shape: [32]}
  text: {const: {text: tanh}}
  mode: {const: {import: signatures.py:Mode.FANCY}}
  rounding: {const: {import: signatures.py:Rounding.DOWN}}
  function: {const: {import: signatures.py:twice}}
  dtype: {const: bf16}
  tiling: {const: {call: signatures.py:Tiling, args: [[64, 128], f32]}}
---
name: python_numbers
entry: signatures.py:python_numbers
targets: sm_90a
args:
  out: {output: i64, shape: [32]}
  wide: {const: 2 ** 40}
  plain: {const: -7}
  real: {const: 12.0}
  flag: {const: true}
---
name: sequences
entry: signatures.py:sequences
targets: sm_90a
dims: {n: {}}
args:
  out: {output: i64, shape: [32]}
  typed: {input: f32, shape: [n], count: 2}
  plain: {scalar: i32, count: 3}
  items: {pointer: u8, count: 2}
---
name: quoted
entry: signatures.py:quoted
targets: sm_90a
args:
  out: {output: i64, shape: [32]}
  n: {const: 4}
  wide: {const: 2 ** 40}
  parts: {scalar: i32, count: 2}
---
name: keywords
entry: signatures.py:keywords
targets: sm_90a
args:
  second: {scalar: i64}
  first: {scalar: i32}
  out: {output: i64, shape: [32]}
  stream: stream
---
name: unused
entry: signatures.py:unused
targets: sm_90a
dims: {m: {}}
args:
  out: {output: i64, shape: [32]}
  before: {input: f32, shape: [m]}
  n: {scalar: i32}
  pointer: {pointer: u8}
  value: {scalar: i64}
  after: {scalar: f32}
  stream: stream
---
name: nested
entry: signatures.py:nested
targets: sm_90a
dims: {m: {}}
args:
  out: {output: i64, shape: [32]}
  outer:
    struct: signatures.py:Outer
    fields:
      tables:
        tuple:
          table: {input: i32, shape: [m]}
          gap: none
      inner:
        struct: signatures.py:Inner
        fields:
          mode: {const: {import: signatures.py:Mode.PLAIN}}
          count: {scalar: i32}
  maybe: none
  window: {scalar: i32}
---
name: configured
entry: signatures.py:Configured
targets: sm_90a
init:
  tiling: {call: signatures.py:Tiling, kwargs: {shape: [64, 128], dtype: fp4}}
  mode: {import: signatures.py:Mode.FANCY}
  tile: [1, [2, 3]]
args:
  out: {output: i64, shape: [32]}
---
name: adapted
entry: signatures.py:adapted
targets: sm_90a
matrix: {form: [method, partial]}
init: {form: form}
args:
  out: {output: i64, shape: [32]}
  first: {scalar: i32}
---
name: streamed
entry: signatures.py:streamed
targets: sm_90a
matrix: {kind: [driver, runtime, optional, quoted]}
init: {kind: kind}
args:
  out: {output: i64, shape: [32]}
  stream: stream
---
name: ambient_stream
entry: signatures.py:streamed
targets: sm_90a
init: {kind: {text: ambient}}
args:
  out: {output: i64, shape: [32]}
