name: echo_scalars
entry: echo.py:scalars
targets: sm_90a
args:
  out:  {output: i64, shape: [13]}
  b:    {scalar: bool}
  i8:   {scalar: i8}
  i16:  {scalar: i16}
  i32:  {scalar: i32}
  i64:  {scalar: i64}
  u8:   {scalar: u8}
  u16:  {scalar: u16}
  u32:  {scalar: u32}
  u64:  {scalar: u64}
  f16:  {scalar: f16}
  bf16: {scalar: bf16}
  f32:  {scalar: f32}
  f64:  {scalar: f64}
  stream: stream
---
name: echo_tensors
entry: echo.py:tensors
targets: sm_90a
matrix:
  extra: [false, true]
dims:
  a: {}
  b: {}
  c: {multiple_of: 2}
  d: {}
  e: {bits: 64}
  k: {min: 0}
  pitch: {bits: 32, multiple_of: 1}
args:
  out:        {output: i64, shape: [32]}
  compact:    {input: f8e4m3, shape: [a, b, c], align: 1}
  strided:    {input: bf16, shape: [d, a + 1, b], strides: [_, 1, pitch], align: 2}
  wide:       {input: u8, shape: [e, 3], strides: [_, 1], large: true}
  packed:     {input: fp4, shape: [d, 32]}
  maybe:      {input: i32, shape: [k], if: extra, param: optional}
  address:    {pointer: f32, align: 8}
  rows:       {scalar: i64, value: a * d}
  half_width: {scalar: i32, value: c // 2}
  stream:     stream
---
name: echo_groups
entry: echo.py:groups
targets: sm_90a
matrix:
  world: [1, 3]
  biased: [false, true]
  mode: [PLAIN, FANCY]
dims:
  n: {}
  t: {}
args:
  out:   {output: i64, shape: [32]}
  parts: {input: f32, shape: [n], count: world}
  pair:
    tuple:
      first:  {scalar: i64}
      second: {pointer: i32}
  epilogue:
    struct: echo.py:Epilogue
    fields:
      alpha: {scalar: f32, default: 1.5}
      bias:  {input: f16, shape: [n], if: biased}
      mode:  {const: {import: echo.py:Mode, attribute: mode}}
  schedule:
    struct: echo.py:Schedule
    fields:
      table: {input: i32, shape: [t]}
      tiles: {scalar: i32, value: "ceil_div(n, 4)"}
  stream: stream
---
name: echo_device
entry: echo.py:device_facts
targets: sm_90a
dims:
  d: {}
args:
  out:      {output: i64, shape: [3]}
  x:        {input: f32, shape: [d]}
  scale:    {scalar: f32, default: d ** -0.5}
  sms:      {scalar: i32, value: sm_count}
  clusters: {scalar: i32, value: active_clusters(2)}
  stream:   stream
