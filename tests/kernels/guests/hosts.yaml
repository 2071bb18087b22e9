# Many of these are meant to fail.
name: chain
entry: hosts.py:chain
targets: sm_90a
pdl_without_wait: true
args:
  out: {inout: i32, shape: [4]}
  stream: stream
---
name: pair
entry: hosts.py:pair
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
  n: {scalar: i32, min: 1}
  stream: stream
---
name: unanswered
entry: hosts.py:asking
targets: sm_90a
matrix:
  question: [hardware_info, clusters, driver, runtime, properties, guess, torch]
args:
  out: {inout: i32, shape: [4]}
  question: {const: question}
---
name: answered
entry: hosts.py:asking
targets: sm_90a
matrix:
  question: [hardware_info, driver, runtime, properties, torch]
device: {sm_count: 114}
args:
  out: {inout: i32, shape: [4]}
  question: {const: question}
---
name: narrow
entry: hosts.py:typed
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
  wide: {scalar: i32}
---
name: unsigned
entry: hosts.py:typed
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
  wide: {scalar: u64}
---
name: integer
entry: hosts.py:typed
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
  real: {scalar: i32}
---
name: constexpr
entry: hosts.py:typed
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
  fixed: {scalar: i32}
---
name: tensor_for_scalar
entry: hosts.py:typed
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
  wide: {input: i64, shape: [4]}
---
name: quoted_narrow
entry: hosts.py:quoted
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
  wide: {scalar: i32}
---
name: quoted_constexpr
entry: hosts.py:quoted
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
  fixed: {scalar: i32}
---
name: computing_struct
entry: hosts.py:typed
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
  group: {struct: hosts.py:Doubling, fields: {n: {scalar: i32}}}
---
name: misspelt
entry: hosts.py:typed
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
  wyde: {scalar: i64}
---
name: incomplete
entry: hosts.py:pair
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
---
name: kernel_as_entry
entry: hosts.py:copy
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
  value: {scalar: i32}
---
name: undecorated
entry: hosts.py:ask
targets: sm_90a
args:
  out: {inout: i32, shape: [4], param: question}
---
name: inexpressible
entry: hosts.py:inexpressible
targets: sm_90a
matrix:
  what: [printf, read, write, programmatic_event, launch_completion_event, nothing]
args:
  out: {inout: i32, shape: [4]}
  n: {scalar: i32}
  what: {const: what}
---
name: looked_up
entry: hosts.py:looked_up
targets: sm_90a
args:
  out: {inout: i32, shape: [4]}
  n: {scalar: i32, min: 0}
---
name: tma
entry: hosts.py:tma
targets: sm_90a
matrix:
  encoded: [false, true]
  rows: [free, fixed, offset, compact, unaligned]
dims: {m: {}, n: {}, pitch: {multiple_of: 1}}
args:
  out: {inout: i32, shape: [4]}
  src:
    input: f32
    shape: [m, "18 if rows in ['fixed', 'offset'] else n"]
    align: 4 if rows == 'unaligned' else 16
    strides: "[pitch, 1] if rows == 'free' else null"
  encoded: {const: encoded}
  skip: {const: 64 if rows == 'offset' else 0}
