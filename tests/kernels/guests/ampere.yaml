# This is meant to fail.
name: too_new
entry: hosts.py:too_new
targets: sm_80
pdl_without_wait: true
args:
  out: {inout: i32, shape: [4]}
