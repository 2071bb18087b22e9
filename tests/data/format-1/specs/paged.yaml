name: paged
entry: hosts.py:cooperative
targets: sm_90a
tune:
  run: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  twin: [0, 1]
device: {sm_count: 132}
args:
  out: {inout: i32, shape: [1]}
  blocks: {scalar: i32, max: 1000 + twin}
  stream: stream
when: 10 * run <= blocks < 10 * run + 10 + twin
