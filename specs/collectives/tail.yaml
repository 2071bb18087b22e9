# All-reduces and normalises the routed part, beside a reduce-scatter of the shared part.
name: tail_collect
entry: tail.py:Collect
targets: [sm_90a, sm_100f, sm_120f]
matrix:
  protocol: [1]
  world: [2, 4, 8, 16]
  transport: [peers, multicast]
tune:
  clustered: [true, false]
where: transport == 'peers' or sm < 120
default_build: [sm == 90, world == 8 or (world < 8 and transport == 'peers')]
let: {latent: 3584, hidden: 7168}
init: {transport: transport, clustered: clustered}
dims:
  m: {min: 0, max: 128}
  capacity: {}
when: m <= capacity
args:
  routed_part:
    param: routed
    struct: tail.py:Part
    fields:
      routed:         {param: x, input: bf16, shape: [m, latent], strides: [_, 1]}
      normalised:     {param: out, output: bf16, shape: [m, latent]}
      routed_mailbox: {param: mailbox, inout: bf16, shape: [3, world, capacity, latent]}
      routed_table:   {param: table, input: i64, shape: [world + 1]}
  shared_part:
    param: shared
    struct: tail.py:Part
    fields:
      shared:         {param: x, input: bf16, shape: [m, hidden], strides: [_, 1]}
      scattered:      {param: out, output: bf16, shape: [m, hidden // world]}
      shared_mailbox: {param: mailbox, inout: bf16, shape: [3, world, capacity, hidden // world]}
      shared_table:   {param: table, input: i64, shape: [world + 1]}
  weight: {input: bf16, shape: [latent]}
  eps:    {scalar: f32, min: 0}
  steps:  {scalar: i32, min: 1, max: 3, default: 3}   # 1 only sends, and 2 only polls
  link:
    struct: builder.device.epochs:Link
    fields:
      state:   {inout: i32, shape: [4], align: 16}
      alarm:   {pointer: i32}
      timeout: {scalar: i64, min: 0}
      rank:    {scalar: i32, min: 0, max: world - 1}
  stream: stream
