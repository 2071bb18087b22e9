# The latent MoE tail's up-projection: adds the shared part, and publishes this rank's columns.
name: tail_project
entry: projection.py:Projection
targets: sm_90a   # No other GPU has WGMMA, so no other target builds.
matrix:
  protocol: [1]
  world: [2, 4, 8, 16]
  transport: [peers, multicast]
  early_weight: [false, true]   # true reads b before the PDL wait: no running kernel may write it
defaults:
  early_weight: false
tune:
  rows: [16, 64, 128]
default_build:
  - world == 8 or (world < 8 and transport == 'peers')
  - rows != 64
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
  blocks:
    scalar: i32
    # A tile gets no more blocks than the largest cluster that fits.
    value: >-
      min(sm_count, hidden // world // 64 * (8 if active_clusters(8) > 0
      else 4 if active_clusters(4) > 0 else 2 if active_clusters(2) > 0 else 1))
  link:
    struct: builder.device.epochs:Link
    fields:
      state:   {inout: i32, shape: [4], align: 16}
      alarm:   {pointer: i32}
      timeout: {scalar: i64, min: 0}
      rank:    {scalar: i32, min: 0, max: world - 1}
  stream: stream
