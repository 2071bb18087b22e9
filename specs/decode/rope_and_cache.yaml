# Normalises and rotates the q and k of each row's newest token, and caches its k and v.
name: rope_and_cache
entry: rope.py:rope_and_cache
targets: sm_90a
matrix:
  dtype: [bf16, f16]
  head_size: [64, 128]
  normed: [false, true]
dims:
  m: {}
  all_heads: {min: 3, max: 2**16}
  kv_heads: {max: 2**14}
  positions: {max: 2**24 - 1}
  pages: {}
  page_size: {max: 2**16}
  entries: {}
  table_pitch: {multiple_of: 1}
x-cache: &cache
  inout: dtype
  shape: [pages, page_size, kv_heads, head_size]
  strides: [_, _, _, 1]
  large: true
args:
  qkv:     {input: dtype, shape: [m, all_heads, head_size], strides: [_, _, 1], large: true}
  cos_sin: {input: f32, shape: [positions, head_size]}
  cache:
    struct: paging.py:Cache
    fields:
      k_cache: *cache
      v_cache: *cache
      page_table: {input: i32, shape: [m, entries], strides: [table_pitch, 1]}
      lengths:    {input: i32, shape: [m]}
  q: {output: dtype, shape: [m, all_heads - 2 * kv_heads, head_size], strides: [_, _, 1], large: true}
  q_weight: {input: dtype, shape: [head_size], if: normed}
  k_weight: {input: dtype, shape: [head_size], if: normed}
  eps:      {scalar: f32, default: 1e-6, min: 0}
  stream:   stream
when:
  - all_heads > 2 * kv_heads
  - entries * page_size <= 2**30
