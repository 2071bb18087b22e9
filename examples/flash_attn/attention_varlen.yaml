# flash-attn-4 4.0.0b43, forward on Hopper, over sequences that are packed end to end.
# Sequence i has the queries from q_starts[i] up to q_starts[i + 1], and likewise the keys.
name: attention_varlen
entry: flash_attn.cute.flash_fwd_sm90:FlashAttentionForwardSm90
targets: sm_90a
matrix:
  dtype: [bf16]
  head_dim: [128]
  causal: [false, true]
  group: [1, 4]
defaults: {causal: false, group: 1}
where: causal == (group > 1)  # only to keep the example quick to build
let:
  tile_m: 128
init:
  dtype: dtype
  head_dim: head_dim
  qhead_per_kvhead: group
  pack_gqa: group > 1
  is_causal: causal
  tile_m: tile_m
  tile_n: 128
  num_stages: 2
  registers: {call: flash_attn.cute.config:Sm90Registers, kwargs: {mma: 240, producer: 24}}
dims:
  queries: {}
  keys: {}
  kv_heads: {}
  starts: {min: 2}
  slots: {}
args:
  q:         {input: dtype, shape: [queries, kv_heads * group, head_dim], strides: [_, _, 1], param: mQ}
  k:         {input: dtype, shape: [keys, kv_heads, head_dim], strides: [_, _, 1], param: mK}
  v:         {input: dtype, shape: [keys, kv_heads, head_dim], strides: [_, _, 1], param: mV}
  q_starts:  {input: i32, shape: [starts], param: mCuSeqlensQ}
  k_starts:  {input: i32, shape: [starts], param: mCuSeqlensK}
  out:       {output: dtype, shape: [queries, kv_heads * group, head_dim], strides: [_, _, 1], param: mO}
  lse:       {output: f32, shape: [kv_heads * group, queries], align: 4, param: mLSE}
  workspace: {output: i64, shape: [slots, 16], align: 128, param: tensormap_workspace}
  scale:     {scalar: f32, default: head_dim ** -0.5, param: softmax_scale}
  stream:    stream
# Each block keeps a TMA descriptor in `workspace`. The kernel traps if there is no slot for it.
when: slots >= (queries * group + (starts - 1) * (tile_m - 1)) // tile_m * kv_heads
