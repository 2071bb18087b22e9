# The limit in benchmarks/collectives.py: any launch, with no work in it.
name: empty
entry: kernel.py:empty
targets: sm_90a
matrix:
  clustered: [false, true]
args:
  grid:         {scalar: i32, count: 3}
  block:        {scalar: i32, count: 3}
  cluster:      {scalar: i32, count: 3, if: clustered}
  shared_bytes: {scalar: i32, min: 0}
  stream: stream
