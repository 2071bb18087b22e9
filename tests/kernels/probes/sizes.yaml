name: clear
entry: sizes.py:clear
targets: sm_90a
matrix: {wide: [false, true]}
dims: {m: {}, n: {}}
args:
  out: {output: i8, shape: [m, n], strides: [_, 1], large: true}
  wide: {const: wide}
  stream: stream
---
name: counts
entry: sizes.py:counts
targets: sm_90a
args:
  out: {output: i64, shape: [3]}
  rows: {scalar: i32}
  columns: {scalar: i32}
  total: {scalar: i64}
  stream: stream
---
name: seeds
entry: sizes.py:seeds
targets: sm_90a
dims: {n: {}}
args:
  out: {output: i64, shape: [3]}
  seed: {scalar: u64}
  salt: {scalar: i32}
  x: {input: i8, shape: [n]}
  stream: stream
when: seed > 0 and seed % 10 != 3
---
name: divider
entry: sizes.py:divider
targets: sm_90a
dims: {m: {}, n: {}}
args:
  out: {output: i32, shape: [2]}
  dividend: {scalar: i32, min: 0}
  x: {input: i8, shape: [m, n], strides: [0, 0]}
  stream: stream
---
name: array_field
entry: sizes.py:array_field
targets: sm_90a
args:
  tables:
    struct: sizes.py:Tables
    fields:
      table: {input: f32, shape: [4, 8]}
  out: {output: f32, shape: [1]}
  stream: stream
---
name: grouped_heads
entry: sizes.py:grouped_heads
targets: sm_90a
dims: {h: {}, g: {}}
args:
  heads:
    struct: sizes.py:Heads
    fields:
      q: {input: f32, shape: [h]}
      k: {input: f32, shape: [g]}
  out: {output: i32, shape: [h]}
  stream: stream
when: h % g == 0
---
name: far_rows
entry: hosts.py:encoded_tma
targets: sm_90a
dims: {m: {}, n: {}}
args:
  src: {input: f32, shape: [m, n], strides: [_, 1], large: true}
  out: {output: f32, shape: [8, 16]}
  row: {scalar: i32, default: 0}
  stream: stream
