# flash-attn-4 4.0.0b43, forward on Hopper. `group` is the query heads for each key head.
# A causal mask is aligned to the last query and the last key.
name: attention
entry: flash_attn.cute.flash_fwd_sm90:FlashAttentionForwardSm90
targets: sm_90a
matrix:
  dtype: [bf16]
  head_dim: [64, 128]
  causal: [false, true]
  group: [1, 4]
defaults: {causal: false, group: 1}
where:  # only to keep the example quick to build
  - head_dim == 128 or not causal
  - group == 1 or causal
init:
  dtype: dtype
  head_dim: head_dim
  qhead_per_kvhead: group
  pack_gqa: group > 1
  is_causal: causal
  # The tiles and register budgets that the library picks for these head sizes.
  tile_m: 192 if head_dim <= 64 else 128
  tile_n: 128
  num_stages: 2
  registers:
    call: flash_attn.cute.config:Sm90Registers
    kwargs:
      mma: 160 if head_dim <= 64 else 240
      producer: 32 if head_dim <= 64 else 24
dims:
  batch: {}
  queries: {}
  keys: {}
  kv_heads: {}
args:
  q:      {input: dtype, shape: [batch, queries, kv_heads * group, head_dim], strides: [_, _, _, 1], param: mQ}
  k:      {input: dtype, shape: [batch, keys, kv_heads, head_dim], strides: [_, _, _, 1], param: mK}
  v:      {input: dtype, shape: [batch, keys, kv_heads, head_dim], strides: [_, _, _, 1], param: mV}
  out:    {output: dtype, shape: [batch, queries, kv_heads * group, head_dim], strides: [_, _, _, 1], param: mO}
  lse:    {output: f32, shape: [batch, kv_heads * group, queries], align: 4, param: mLSE}
  scale:  {scalar: f32, default: head_dim ** -0.5, param: softmax_scale}
  stream: stream
