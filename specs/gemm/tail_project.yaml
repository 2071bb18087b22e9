# The latent MoE tail's up-projection: adds the shared part, and publishes this rank's columns.
name: tail_project
entry: projection.py:Projection
targets: sm_90a
matrix:
  protocol: [2]
  world: [2, 4, 8, 16]
  transport: [peers, multicast]
  early_weight: [false, true]   # true reads b before the PDL wait: no running kernel may write it
defaults:
  early_weight: false
tune:
  clustered: [true, false]
  rows: [16, 64, 128]
default_build:
  - world == 8 or (world < 8 and transport == 'peers')
  - rows == 128 or (rows == 16 and clustered)
let: {latent: 3584, hidden: 7168}
init: {rows: rows, early_weight: early_weight, transport: transport}
dims:
  m: {max: rows}
  capacity: {}
when: m <= capacity
args:
  a:       {input: bf16, shape: [m, latent]}
  b:       {input: bf16, shape: [hidden // world, latent], strides: [_, 1]}
  shared:  {input: bf16, shape: [m, hidden // world]}
  mailbox: {inout: bf16, shape: [3, 1, capacity, hidden]}
  table:   {input: i64, shape: [world + 1]}
  blocks:  {scalar: i32, value: sm_count if clustered else 1}   # with 1, K is not split
  link:
    struct: builder.device.epochs:Link
    fields:
      state:   {inout: i32, shape: [4], align: 16}
      alarm:   {pointer: i32}
      timeout: {scalar: i64, min: 0}
      rank:    {scalar: i32, min: 0, max: world - 1}
  stream: stream
