name: named_tuple
entry: structs.py:from_field
targets: sm_90a
args:
  holder: {struct: structs.py:AsTuple, fields: {table: {input: f32, shape: [4, 8]}}}
  out: {output: f32, shape: [1]}
---
name: quoted
entry: structs.py:from_field
targets: sm_90a
args:
  holder: {struct: structs.py:Quoted, fields: {table: {input: f32, shape: [4, 8]}}}
  out: {output: f32, shape: [1]}
---
name: tensor
entry: structs.py:from_field
targets: sm_90a
args:
  holder: {struct: structs.py:AsTensor, fields: {table: {input: f32, shape: [4, 8]}}}
  out: {output: f32, shape: [1]}
---
name: nested
entry: structs.py:from_nested
targets: sm_90a
args:
  holder:
    struct: structs.py:Outer
    fields:
      inner: {struct: structs.py:AsData, fields: {table: {input: f32, shape: [4, 8]}}}
      pair:
        tuple:
          first: {input: f32, shape: [4, 8]}
          second: {input: f32, shape: [4, 8]}
  out: {output: f32, shape: [1]}
---
name: counted
entry: structs.py:from_list
targets: sm_90a
args:
  tables: {input: f32, shape: [4, 8], count: 2}
  out: {output: f32, shape: [1]}
---
name: asking
entry: structs.py:answering
targets: sm_90a
matrix:
  question:
    [equal, shapes, distinct, number, stride, empty, remainder, divides, order, quotient, same,
     fixed, multiple, numpy, reflected, array, typed, typed_first]
dims: {h: {multiple_of: 4}, g: {min: 0}}
args:
  holder:
    struct: structs.py:Asking
    fields:
      q: {input: f32, shape: [h, 64], strides: [_, 1]}
      k: {input: f32, shape: [g, 64]}
      v: {input: f32, shape: [g, 64]}
      question: {const: question}
  out: {output: f32, shape: [1]}
---
name: keeping
entry: structs.py:answering
targets: sm_90a
dims: {h: {}}
args:
  holder: {struct: structs.py:Keeping, fields: {q: {input: f32, shape: [h]}}}
  out: {output: f32, shape: [1]}
