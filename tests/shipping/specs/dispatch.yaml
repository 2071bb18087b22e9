# Built for two GPU models, with equal cubins.
name: per_model
entry: kernel.py:Affine
targets: sm_90a
tune: {sms: [114, 132]}
device: {sm_count: sms}
init: {offset: 3}
dims: {n: {}}
args:
  x:      {input: f32, shape: [n]}
  out:    {output: f32, shape: [n]}
  alpha:  {scalar: f32, default: 1.0}
  stream: stream
---
# Which variant takes a call depends on the GPU's size.
name: by_size
entry: kernel.py:Affine
targets: sm_90a
tune: {threads: [256, 128]}
init: {threads: threads, offset: 4}
dims: {n: {}}
args:
  x:      {input: f32, shape: [n]}
  out:    {output: f32, shape: [n]}
  alpha:  {scalar: f32, default: 1.0}
  stream: stream
when: (threads == 256) == (n > sm_count)
---
# The fixed size comes first in dispatch, but refuses some calls.
name: special
entry: kernel.py:Affine
targets: sm_90a
matrix: {size: [1024, 0]}
tune: {threads: [256, 128]}
init: {threads: threads, offset: 5}
dims: {n: {}}
args:
  x:      {input: f32, shape: ["size if size else n"]}
  out:    {output: f32, shape: ["size if size else n"]}
  alpha:  {scalar: f32, default: 1.0}
  stream: stream
when: size == 0 or alpha > 0
