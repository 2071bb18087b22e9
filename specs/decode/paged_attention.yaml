# out = softmax(scale * q @ keys.T) @ values, over the first `lengths` tokens of each row's pages.
name: paged_attention
entry: attention.py:PagedAttention
targets: sm_90a
matrix:
  dtype: [bf16, f16]
  head_size: [64, 128]
init:
  stages: 3 if head_size == 64 else 2   # so that a block fits beside one of a GEMM
dims:
  m: {max: 65535}
  heads: {max: 2**14}
  kv_heads: {max: 2**14}
  pages: {}
  page_size: {multiple_of: 16, max: 2**16}
  entries: {}
  table_pitch: {multiple_of: 1}
x-heads: &heads {shape: [m, heads, head_size], strides: [_, _, 1], large: true}
x-cache: &cache
  input: dtype
  shape: [pages, page_size, kv_heads, head_size]
  strides: [_, _, _, 1]
  large: true
args:
  q: {input: dtype, <<: *heads}
  cache:
    struct: paging.py:Cache
    fields:
      k_cache: *cache
      v_cache: *cache
      page_table: {input: i32, shape: [m, entries], strides: [table_pitch, 1]}
      lengths:    {input: i32, shape: [m]}
  out:   {output: dtype, <<: *heads}
  scale: {scalar: f32, default: head_size ** -0.5}
  splits: {scalar: i32, default: 0, min: 0, max: 16}   # 0 chooses from the sizes
  gpu:
    struct: clusters.py:Gpu
    fields:
      sms: {scalar: i32, value: sm_count}
      largest_cluster:
        scalar: i32
        value: >-
          16 if active_clusters(16) > 0 else 8 if active_clusters(8) > 0
          else 4 if active_clusters(4) > 0 else 2 if active_clusters(2) > 0 else 1
  stream: stream
when:
  - heads % kv_heads == 0
  - entries * page_size <= 2**30
