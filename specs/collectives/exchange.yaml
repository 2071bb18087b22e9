# Sends this rank's heads of the queries to every rank.
name: query_send
entry: gathers.py:Send
targets: [sm_90a, sm_100f, sm_120f]
matrix:
  protocol: [2]
  world: [2, 4, 8, 16]
  transport: [peers, multicast]
  dtype: [bf16, f16, f8e4m3]
where: transport == 'peers' or sm < 120
default_build: [sm == 90, world <= 8, transport == 'peers' or world == 8, dtype == bf16]
init: {transport: transport}
dims:
  t: {min: 0}
  h: {}
  d: {multiple_of: 128 // bits(dtype)}
  capacity: {max: 65535}
  row_words: {multiple_of: 4}
  parcels: {}
when: [t <= capacity, 32 * row_words == h * d * bits(dtype), parcels == (row_words + 127) // 128]
args:
  x: {input: dtype, shape: [t, h, d], strides: [_, d, 1]}
  buffers:
    struct: exchange.py:Buffers
    fields:
      payload: {inout: i32, shape: [2, world, capacity, row_words]}
      notes:   {inout: i32, shape: [2, capacity, parcels, world, 2]}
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
# Waits for all ranks' heads, and lays them side by side.
name: query_collect
entry: gathers.py:collect_queries
targets: [sm_90a, sm_100f, sm_120f]
matrix:
  protocol: [2]
  world: [2, 4, 8, 16]
  transport: [peers, multicast]
  dtype: [bf16, f16, f8e4m3]
where: transport == 'peers' or sm < 120
default_build: [sm == 90, world <= 8, transport == 'peers' or world == 8, dtype == bf16]
dims:
  t: {min: 0}
  h: {multiple_of: world}
  d: {multiple_of: 128 // bits(dtype)}
  capacity: {max: 65535}
  row_words: {multiple_of: 4}
  parcels: {}
when: [t <= capacity, 32 * row_words * world == h * d * bits(dtype), parcels == (row_words + 127) // 128]
args:
  out: {output: dtype, shape: [t, h, d], strides: [_, d, 1]}
  buffers:
    struct: exchange.py:Buffers
    fields:
      payload: {inout: i32, shape: [2, world, capacity, row_words]}
      notes:   {inout: i32, shape: [2, capacity, parcels, world, 2]}
      table:   {input: i64, shape: [world + 1]}
  link:
    struct: builder.device.epochs:Link
    fields:
      state:   {inout: i32, shape: [4], align: 16}
      alarm:   {pointer: i32}
      timeout: {scalar: i64, min: 0}
      rank:    {scalar: i32, min: 0, max: world - 1}
  transport: {const: transport}
  stream: stream
---
# Sends this rank's rows of KV to every rank.
name: kv_send
entry: gathers.py:Send
targets: [sm_90a, sm_100f, sm_120f]
matrix:
  protocol: [2]
  world: [2, 4, 8, 16]
  transport: [peers, multicast]
  dtype: [bf16, f16, f8e4m3]
where: transport == 'peers' or sm < 120
default_build: [sm == 90, world <= 8, transport == 'peers' or world == 8, dtype == bf16]
init: {transport: transport}
dims:
  t: {min: 0}
  d: {multiple_of: 128 // bits(dtype)}
  capacity: {max: 65535}
  row_words: {multiple_of: 4}
  parcels: {}
when: [t <= capacity, 32 * row_words == d * bits(dtype), parcels == (row_words + 127) // 128]
args:
  x: {input: dtype, shape: [t, d], strides: [_, 1], large: true}
  buffers:
    struct: exchange.py:Buffers
    fields:
      payload: {inout: i32, shape: [2, world, capacity, row_words]}
      notes:   {inout: i32, shape: [2, capacity, parcels, world, 2]}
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
# Waits for all ranks' rows, and lays them one after another.
name: kv_collect
entry: gathers.py:collect_rows
targets: [sm_90a, sm_100f, sm_120f]
matrix:
  protocol: [2]
  world: [2, 4, 8, 16]
  transport: [peers, multicast]
  dtype: [bf16, f16, f8e4m3]
where: transport == 'peers' or sm < 120
default_build: [sm == 90, world <= 8, transport == 'peers' or world == 8, dtype == bf16]
dims:
  t: {min: 0, multiple_of: world}
  d: {multiple_of: 128 // bits(dtype)}
  capacity: {max: 65535}
  row_words: {multiple_of: 4}
  parcels: {}
when: [t <= capacity * world, 32 * row_words == d * bits(dtype), parcels == (row_words + 127) // 128]
args:
  out: {output: dtype, shape: [t, d], strides: [_, 1], large: true}
  buffers:
    struct: exchange.py:Buffers
    fields:
      payload: {inout: i32, shape: [2, world, capacity, row_words]}
      notes:   {inout: i32, shape: [2, capacity, parcels, world, 2]}
      table:   {input: i64, shape: [world + 1]}
  link:
    struct: builder.device.epochs:Link
    fields:
      state:   {inout: i32, shape: [4], align: 16}
      alarm:   {pointer: i32}
      timeout: {scalar: i64, min: 0}
      rank:    {scalar: i32, min: 0, max: world - 1}
  transport: {const: transport}
  stream: stream
---
# Sends each rank its heads of this rank's partial attention output, with their log-sum-exp.
name: attention_send
entry: merge.py:send
targets: [sm_90a, sm_100f, sm_120f]
matrix:
  protocol: [2]
  world: [2, 4, 8, 16]
  dtype: [bf16, f16]
  lse_dtype: [f32, bf16, f16]
  ragged: [false, true]
default_build: [sm == 90, world <= 8, dtype == bf16, lse_dtype == f32]
dims:
  t: {min: 0}
  h: {multiple_of: world}
  sequence_count: {}
  lse_pitch: {multiple_of: 1}
  lse_step: {multiple_of: 1}
  d: {multiple_of: 128 // bits(dtype)}
  capacity: {max: 65535}
  row_words: {multiple_of: 4}
  parcels: {}
when: [t <= capacity, 2 * row_words * world == h * d, parcels * world == h * ((d + 255) // 256)]
args:
  x:   {input: dtype, shape: [t, h, d], strides: [_, _, 1]}
  lse: {input: lse_dtype, shape: [t, h], strides: [lse_pitch, lse_step], align: bits(lse_dtype) // 8}
  sequences:
    if: ragged
    struct: merge.py:Sequences
    fields:
      lengths: {input: i32, shape: [sequence_count]}
      starts:  {input: i32, shape: [sequence_count + 1]}
  to_base_2: {scalar: f32}
  buffers:
    struct: exchange.py:Buffers
    fields:
      payload: {inout: i32, shape: [2, world, capacity, row_words]}
      notes:   {inout: i32, shape: [2, capacity, parcels, world, 2]}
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
# Waits for all ranks' parts of this rank's heads, and merges them.
name: attention_merge
entry: merge.py:merge
targets: [sm_90a, sm_100f, sm_120f]
matrix:
  protocol: [2]
  world: [2, 4, 8, 16]
  dtype: [bf16, f16]
default_build: [sm == 90, world <= 8, dtype == bf16]
dims:
  t: {min: 0}
  h: {}
  d: {multiple_of: 128 // bits(dtype)}
  capacity: {max: 65535}
  row_words: {multiple_of: 4}
  parcels: {}
when: [t <= capacity, 2 * row_words == h * d, parcels == h * ((d + 255) // 256)]
args:
  out:    {output: dtype, shape: [t, h, d], strides: [_, _, 1]}
  buffers:
    struct: exchange.py:Buffers
    fields:
      payload: {inout: i32, shape: [2, world, capacity, row_words]}
      notes:   {inout: i32, shape: [2, capacity, parcels, world, 2]}
      table:   {input: i64, shape: [world + 1]}
  link:
    struct: builder.device.epochs:Link
    fields:
      state:   {inout: i32, shape: [4], align: 16}
      alarm:   {pointer: i32}
      timeout: {scalar: i64, min: 0}
      rank:    {scalar: i32, min: 0, max: world - 1}
  stream: stream
