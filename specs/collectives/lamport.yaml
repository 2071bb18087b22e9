# Sends this rank's contribution, which may be the sum of its experts' rows.
name: lamport_publish
entry: publish.py:Publish
targets: [sm_90a, sm_100f, sm_120f]
matrix:
  protocol: [1]
  world: [2, 4, 8, 16]
  transport: [peers, multicast]
  to: [everyone, owners, columns]
  # The dtype of the routes' weights, and whether a shared expert is added.
  routing: [null, [bf16, false], [bf16, true], [f32, false], [f32, true]]
let:
  routed: routing != null
  weights_dtype: routing[0]
  with_shared: routing[1]
where:
  - transport == 'peers' or sm < 120
  - not (routed and to == 'columns')
  - to != 'owners' or transport == 'peers'
default_build: [sm == 90, world <= 8, transport == 'peers' or world == 8]
init: {to: to, transport: transport}
dims:
  m: {min: 0, max: 65535}
  rows: {min: 0}
  n: {multiple_of: 8 * world if to == 'owners' else 8}
  k: {max: 16}
  capacity: {}
  index_pitch: {multiple_of: 1}
  weight_pitch: {multiple_of: 1}
  width: {multiple_of: 8}
when:
  - m <= capacity
  - width == (n // world if to == 'owners' else n * world if to == 'columns' else n)
args:
  x: {input: bf16, shape: [rows if routed else m, n], strides: [_, 1], large: true}
  routes:
    if: routed
    struct: publish.py:Routes
    fields:
      indices: {input: i32, shape: [m, k], strides: [index_pitch, 1]}
      weights: {input: weights_dtype, shape: [m, k], strides: [weight_pitch, 1], align: bits(weights_dtype) // 8}
      shared:  {input: bf16, shape: [m, n], strides: [_, 1], if: with_shared}
      scale:   {scalar: f32, default: 1}
  mailbox: {inout: bf16, shape: [3, 1 if to == 'columns' else world, capacity, width]}
  table:   {input: i64, shape: [world + 1]}
  link:
    struct: builder.device.epochs:Link
    fields:
      state:   {inout: i32, shape: [4], align: 16}
      alarm:   {pointer: i32}
      timeout: {scalar: i64, min: 0}
      rank:    {scalar: i32, min: 0, max: world - 1}
  stream: stream
---
# Waits for a mailbox, copies it out and empties it. Several sources are added up.
name: lamport_copy
entry: consume.py:Copy
targets: [sm_90a, sm_100f, sm_120f]
matrix:
  protocol: [1]
  sources: [1, 2, 4, 8, 16]
  transport: [peers, multicast]
  sentinel: [half, word]
where:
  - transport == 'peers' or sm < 120
  - sources == 1 or sentinel == 'half'
default_build: [sm == 90, sources <= 8, transport == 'peers' or sources == 1 or sources == 8]
init: {sentinel: sentinel, transport: transport}
dims:
  m: {min: 0, max: 65535}
  n: {multiple_of: 8}
  capacity: {}
when: [m <= capacity, sources > 1 or n % (8 * ranks) == 0]
args:
  out:     {output: bf16, shape: [m, n], strides: [_, 1]}
  mailbox: {inout: bf16, shape: [3, sources, capacity, n]}
  ranks:   {scalar: i32, min: 1, max: 16}
  link:
    struct: builder.device.epochs:Link
    fields:
      state:   {inout: i32, shape: [4], align: 16}
      alarm:   {pointer: i32}
      timeout: {scalar: i64, min: 0}
      rank:    {scalar: i32, min: 0, max: ranks - 1}
  stream: stream
---
# The middle of a two-shot all-reduce. `like` gives only its number of rows.
name: all_reduce_relay
entry: consume.py:Relay
targets: [sm_90a, sm_100f, sm_120f]
matrix:
  protocol: [1]
  world: [2, 4, 8, 16]
  transport: [peers, multicast]
  with_residual: [false, true]
where: transport == 'peers' or sm < 120
default_build: [sm == 90, world <= 8, transport == 'peers' or world == 8]
init: {transport: transport}
dims:
  m: {min: 0, max: 65535}
  n: {multiple_of: 8}
  capacity: {}
  width: {multiple_of: 8}
when: [m <= capacity, n == width * world]
args:
  like:     {input: bf16, shape: [m, n], strides: [_, 1]}
  residual: {input: bf16, shape: [m, n], strides: [_, 1], if: with_residual}
  mailbox:  {inout: bf16, shape: [3, world, capacity, width]}
  sums:     {inout: bf16, shape: [3, 1, capacity, n]}
  table:    {input: i64, shape: [world + 1]}
  link:
    struct: builder.device.epochs:Link
    fields:
      state:   {inout: i32, shape: [4], align: 16}
      alarm:   {pointer: i32}
      timeout: {scalar: i64, min: 0}
      rank:    {scalar: i32, min: 0, max: world - 1}
  stream: stream
---
# Adds up a mailbox and a residual, and normalises. One source already holds the residual.
name: all_reduce_norm
entry: consume.py:reduce_and_norm
targets: [sm_90a, sm_100f, sm_120f]
matrix:
  protocol: [1]
  sources: [1, 2, 4, 8, 16]
  transport: [peers, multicast]
tune:
  clustered: [true, false]
where: transport == 'peers' or sm < 120
default_build: [sm == 90, sources <= 8, transport == 'peers' or sources == 1 or sources == 8]
dims:
  m: {min: 0, max: 65535}
  n: {multiple_of: 1024, max: 16384}
  capacity: {}
when: m <= capacity
args:
  fusion:
    struct: consume.py:Residual
    fields:
      residual:     {input: bf16, shape: [m, n], strides: [_, 1], if: sources > 1}
      residual_out: {output: bf16, shape: [m, n], strides: [_, 1], in_place: [residual]}
  weight:        {input: bf16, shape: [n]}
  out:           {output: bf16, shape: [m, n], strides: [_, 1], in_place: [residual]}
  eps:           {scalar: f32, min: 0}
  weight_offset: {scalar: f32, default: 0}
  mailbox:       {inout: bf16, shape: [3, sources, capacity, n]}
  ranks:         {scalar: i32, min: 1, max: 16}
  link:
    struct: builder.device.epochs:Link
    fields:
      state:   {inout: i32, shape: [4], align: 16}
      alarm:   {pointer: i32}
      timeout: {scalar: i64, min: 0}
      rank:    {scalar: i32, min: 0, max: ranks - 1}
  transport: {const: transport}
  clustered: {const: clustered}
  stream: stream
---
# Adds up a mailbox, mixes it into four residual streams, and normalises their weighted sum.
name: all_reduce_mix
entry: consume.py:reduce_and_norm
targets: [sm_90a, sm_100f, sm_120f]
matrix:
  protocol: [1]
  sources: [1, 2, 4, 8, 16]
  transport: [peers, multicast]
tune:
  clustered: [true, false]
where: transport == 'peers' or sm < 120
default_build: [sm == 90, sources <= 8, transport == 'peers' or sources == 1 or sources == 8]
dims:
  m: {min: 0, max: 65535}
  n: {multiple_of: 1024, max: 16384}
  capacity: {}
when: m <= capacity
args:
  fusion:
    struct: consume.py:HyperConnection
    fields:
      streams:     {input: bf16, shape: [m, 4, n], strides: [_, _, 1]}
      post:        {input: f32, shape: [m, 4], strides: [_, 1]}
      comb:        {input: f32, shape: [m, 4, 4], strides: [_, 4, 1]}
      pre:         {input: f32, shape: [m, 4], strides: [_, 1]}
      streams_out: {output: bf16, shape: [m, 4, n], strides: [_, _, 1], in_place: [streams]}
  weight:        {input: bf16, shape: [n]}
  out:           {output: bf16, shape: [m, n], strides: [_, 1]}
  eps:           {scalar: f32, min: 0}
  weight_offset: {scalar: f32, default: 0}
  mailbox:       {inout: bf16, shape: [3, sources, capacity, n]}
  ranks:         {scalar: i32, min: 1, max: 16}
  link:
    struct: builder.device.epochs:Link
    fields:
      state:   {inout: i32, shape: [4], align: 16}
      alarm:   {pointer: i32}
      timeout: {scalar: i64, min: 0}
      rank:    {scalar: i32, min: 0, max: ranks - 1}
  transport: {const: transport}
  clustered: {const: clustered}
  stream: stream
