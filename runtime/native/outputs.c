/* Makes the outputs that a caller leaves out. outputs.py is its twin.
 * The call is checked afterwards like any other, so a recipe that does not fit it is only slow. */
#include "launcher.h"

#define STAND_IN_ADDRESS ((uint64_t)1 << 62)
#define STAND_IN_ROOM ((uint64_t)1 << 54)

enum { LEADING = -1 };

/* The axis at this place of its tensor's shape; negative if there is none. */
static int axis_at(Source source, const Value *given) {
  const Value *tensor = &given[source.leaf];
  return tensor->kind > NUMBER ? rank_of(tensor) - (int)source.from_end : -1;
}

static bool describe(const Output *output, const Value *given, Value *tensor) {
  const int lead = output->leading.leaf < 0 ? 0 : axis_at(output->leading, given);
  const int rank = lead + (int)output->extent_count;
  if (lead < 0 || rank > MAX_RANK) return false;
  for (int axis = 0; axis < lead; axis++)
    tensor->shape[axis] = given[output->leading.leaf].shape[axis];
  for (int axis = lead; axis < rank; axis++) {
    const Source source = output->extents[axis - lead];
    if (source.leaf >= 0 && axis_at(source, given) < 0) return false;
    tensor->shape[axis] =
        source.leaf < 0 ? source.fixed : given[source.leaf].shape[axis_at(source, given)];
  }
  int64_t span = 1;
  for (int64_t i = 0; i < output->nesting_count; i++) {
    const int64_t index = output->nesting[i].index, multiple = output->nesting[i].multiple;
    const int64_t excess = multiple == 1 ? 0 : span % multiple;
    if (excess && __builtin_add_overflow(span, multiple - excess, &span)) return false;
    for (int64_t axis = lead + index; axis >= (index == LEADING ? 0 : lead + index); axis--) {
      tensor->strides[axis] = span;
      if (tensor->shape[axis] && __builtin_mul_overflow(span, tensor->shape[axis], &span))
        return false;
    }
  }
  tensor->kind = output->dtype * KINDS_PER_DTYPE + rank;
  tensor->read_only = false;
  tensor->device = NO_DEVICE;
  tensor->address = STAND_IN_ADDRESS + (uint64_t)output->leaf * STAND_IN_ROOM;
  return true;
}

bool stand_in_for_outputs(const Interface *interface, const Route *route, Call *call) {
  for (Py_ssize_t i = 0; i < route->output_count; i++) {
    const Output *output = &route->outputs[i];
    Value *tensor = &call->given[output->leaf];
    if (tensor->kind != ABSENT || !describe(output, call->given, tensor)) return false;
    call->new_leaves[call->new_count++] = (uint8_t)output->leaf;
  }
  return fold_leading_axes(interface, call);
}

static PyObject *as_tuple(const int64_t *numbers, int count) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) {
    PyObject *number = PyLong_FromLongLong(numbers[i]);
    if (!number || PyTuple_SetItem(tuple, i, number)) Py_CLEAR(tuple);
  }
  return tuple;
}

static PyObject *allocate(PyObject *launcher, const Call *call, const Value *like) {
  PyObject *shape = as_tuple(like->shape, rank_of(like)), *array = NULL;
  PyObject *strides = shape ? as_tuple(like->strides, rank_of(like)) : NULL;
  const int dtype = (int)(like->kind / KINDS_PER_DTYPE);
  const TorchLayout *torch = call->arrays[0].type->torch;
  if (strides && torch && call->on_current_stream && call->in_current_context &&
      element_bits(like) >= 8)
    array = PyObject_CallFunctionObjArgs(torch->empty, shape, strides,
                                         PyTuple_GetItem(torch->dtypes, dtype), NULL);
  else if (strides)
    array = PyObject_CallMethod(launcher, "_allocate", "OiOOLK", call->arrays[0].object, dtype,
                                shape, strides, (long long)call->device,
                                (unsigned long long)(uintptr_t)call->stream);
  Py_XDECREF(shape);
  Py_XDECREF(strides);
  return array;
}

PyObject *allocate_outputs(PyObject *launcher, const Interface *interface, Call *call) {
  PyObject *result = call->new_count > 1 ? PyTuple_New(call->new_count) : NULL;
  if (call->new_count > 1 && !result) return NULL;
  for (int i = 0; i < call->new_count; i++) {
    Value *value = &call->given[call->new_leaves[i]];
    PyObject *array = call->has_framework ? allocate(launcher, call, value) : NULL;
    if (array && result) PyTuple_SetItem(result, i, array);
    if (!result) result = array;
    ArrayType *type = array ? find_array_type(Py_TYPE(array)) : NULL;
    if (!type || !read_array(type, array, false, value) || value->device != call->device) {
      Py_XDECREF(result);
      return NULL;
    }
  }
  if (!fold_leading_axes(interface, call)) Py_CLEAR(result);
  return result;
}
