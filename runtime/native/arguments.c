/* Binds a call's arguments and reads each into a Value. The twin of binding.py, for the
 * common types only. */
#include "launcher.h"

static PyObject *tensor_type, *stream_handle;
static PyObject *number_types; /* maps each of NumPy's that Python has met to int or float */
static PyObject *name_stream, *name_device, *name_options, *name_packed;
static PyObject *name_pdl, *name_order, *name_gradients, *name_allocate;

int arguments_init(void) {
  name_stream = PyUnicode_InternFromString("stream");
  name_device = PyUnicode_InternFromString("device");
  name_options = PyUnicode_InternFromString("options");
  name_pdl = PyUnicode_InternFromString("pdl");
  name_order = PyUnicode_InternFromString("order_streams");
  name_gradients = PyUnicode_InternFromString("check_gradients");
  name_allocate = PyUnicode_InternFromString("allocate");
  number_types = PyDict_New();
  name_packed = PyUnicode_InternFromString("_packed");
  return PyErr_Occurred() ? -1 : 0;
}

void arguments_connect(PyObject *new_tensor_type, PyObject *new_stream_handle) {
  tensor_type = Py_NewRef(new_tensor_type);
  stream_handle = Py_NewRef(new_stream_handle);
}

static bool read_raw_tensor(PyObject *tensor, Value *value) {
  PyObject *packed = PyObject_GetAttr(tensor, name_packed);
  bool whole = packed && PyBytes_Size(packed) == sizeof *value;
  if (whole) memcpy(value, PyBytes_AsString(packed), sizeof *value);
  Py_XDECREF(packed);
  return whole || decline();
}

static bool read_number(PyObject *number, Value *value) {
  value->kind = NUMBER;
  if (PyFloat_CheckExact(number)) {
    value->form = REAL;
    value->real = PyFloat_AsDouble(number);
    return true;
  }
  int overflow;
  value->integer = (uint64_t)PyLong_AsLongLongAndOverflow(number, &overflow);
  value->form = overflow ? UNSIGNED : SIGNED;
  if (overflow) value->integer = PyLong_AsUnsignedLongLong(number);
  return !overflow || !PyErr_Occurred() || decline();
}

PyObject *register_number_type(PyObject *module, PyObject *args) {
  (void)module;
  PyObject *type, *plain_type;
  if (!PyArg_ParseTuple(args, "OO", &type, &plain_type)) return NULL;
  return PyDict_SetItem(number_types, type, plain_type) ? NULL : Py_NewRef(Py_None);
}

static bool read_registered_number(PyObject *number, Value *value) {
  PyObject *plain_type = PyDict_GetItem(number_types, (PyObject *)Py_TYPE(number));
  if (!plain_type) return false;
  PyObject *plain =
      plain_type == (PyObject *)&PyFloat_Type ? PyNumber_Float(number) : PyNumber_Long(number);
  const bool read = plain && read_number(plain, value);
  Py_XDECREF(plain);
  return read || decline();
}

static bool read_leaf(const Argument *argument, PyObject *object, Value *value, Call *call) {
  if (!object || object == Py_None) {
    value->kind = ABSENT;
    call->omits_outputs |= argument->is_output;
    return true;
  }
  call->gives_outputs |= argument->is_output;
  PyTypeObject *type = Py_TYPE(object);
  if (type == &PyFloat_Type || type == &PyLong_Type || type == &PyBool_Type)
    return argument->takes_number && read_number(object, value);
  if (!argument->takes_tensor) return read_registered_number(object, value);
  ArrayType *array_type = find_array_type(type);
  call->fits_an_operator &= array_type && array_type->is_plain_torch;
  if (array_type) {
    if (!read_array(array_type, object, call->check_gradients, value)) return false;
    call->arrays[call->array_count++] = (Array){Py_NewRef(object), array_type, argument->written};
  } else if ((PyObject *)type != tensor_type) {
    return argument->takes_number && read_registered_number(object, value);
  } else if (!read_raw_tensor(object, value)) {
    return false;
  }
  if (call->device == NO_DEVICE) call->device = value->device;
  return value->device == call->device || value->device == NO_DEVICE;
}

__attribute__((noinline)) static bool read_list(const Argument *argument, PyObject *list, Value *values, Call *call) {
  Py_ssize_t length = 0;
  if (list && list != Py_None) {
    if (!PyList_CheckExact(list) && !PyTuple_CheckExact(list)) return false;
    if ((length = PySequence_Size(list)) > argument->items) return false;
  }
  for (int i = 0; i < argument->items; i++) {
    PyObject *item = i < length ? PySequence_GetItem(list, i) : Py_NewRef(Py_None);
    bool read = item && (item != Py_None || i >= length) &&
                read_leaf(argument, item, &values[i], call);
    Py_XDECREF(item);
    if (!read) return decline();
  }
  return true;
}

typedef struct {
  PyObject *stream, *device, *options;
} Reserved;

static PyObject **slot_for(const Interface *interface, PyObject *name, PyObject **given,
                           Reserved *reserved) {
  /* Names written in source are interned, so the first pass nearly always finds them. */
  for (int by_text = 0; by_text < 2; by_text++) {
#define IS(other) (by_text ? PyUnicode_Compare(name, other) == 0 : name == (other))
    for (int i = 0; i < interface->count; i++)
      if (IS(interface->arguments[i].name)) return &given[i];
    if (IS(name_stream)) return &reserved->stream;
    if (IS(name_device)) return &reserved->device;
    if (IS(name_options)) return &reserved->options;
#undef IS
  }
  return NULL;
}

__attribute__((noinline)) static bool read_device_and_options(const Reserved *reserved, Call *call) {
  if (reserved->device && reserved->device != Py_None) {
    if (!PyLong_CheckExact(reserved->device)) return false;
    if ((call->device = PyLong_AsLong(reserved->device)) < 0) return decline();
  }
  if (reserved->options && reserved->options != Py_None) {
    if (!PyDict_CheckExact(reserved->options)) return false;
    PyObject *name, *value;
    for (Py_ssize_t position = 0; PyDict_Next(reserved->options, &position, &name, &value);) {
      bool *option = name == name_pdl         ? &call->pdl
                     : name == name_order     ? &call->order_streams
                     : name == name_gradients ? &call->check_gradients
                     : name == name_allocate  ? &call->may_allocate
                                              : NULL;
      if (!option || !PyBool_Check(value)) return false;
      *option &= value == Py_True;
    }
  }
  return true;
}

/* False unless the arrays come from exactly one framework. */
static bool framework_stream(const Call *call, void **stream) {
  for (int i = 1; i < call->array_count; i++)
    if (call->arrays[0].type->table != call->arrays[i].type->table) return false;
  return call->array_count && current_stream(call->arrays[0].type, call->device, stream);
}

static bool read_stream(PyObject *stream, bool required, Call *call) {
  void *current = NULL;
  const bool has_current = framework_stream(call, &current);
  call->stream = current;
  call->has_framework = call->on_current_stream = has_current;
  call->given_stream = stream;
  call->crosses_streams = false;
  if (!stream || stream == Py_None) return has_current || !required;
  PyObject *handle = PyLong_CheckExact(stream)
                         ? Py_NewRef(stream)
                         : PyObject_CallFunctionObjArgs(stream_handle, stream, NULL);
  if (!handle) return decline();
  call->stream = (void *)(uintptr_t)PyLong_AsUnsignedLongLong(handle);
  Py_DECREF(handle);
  call->on_current_stream &= current == call->stream;
  call->crosses_streams = call->order_streams && call->array_count && !call->on_current_stream;
  return !PyErr_Occurred() || decline();
}

bool read_call(const Interface *interface, PyObject *const *args, Py_ssize_t count, PyObject *names,
               bool needs_stream, Call *call) {
  call->array_count = call->new_count = 0;
  if (count > interface->count) return false;
  PyObject *given[MAX_LEAVES];
  Reserved reserved = {NULL, NULL, NULL};
  for (int i = 0; i < interface->count; i++) given[i] = i < count ? args[i] : NULL;
  for (Py_ssize_t i = 0, named = names ? PyTuple_Size(names) : 0; i < named; i++) {
    PyObject **slot = slot_for(interface, PyTuple_GetItem(names, i), given, &reserved);
    if (!slot || *slot) return decline();
    *slot = args[count + i];
  }

  call->device = NO_DEVICE;
  call->order_streams = call->check_gradients = call->may_allocate = true;
  call->gives_outputs = call->omits_outputs = false;
  call->fits_an_operator = !reserved.stream && !reserved.device && !reserved.options;
  if (names && !read_device_and_options(&reserved, call)) return false;
  Value *value = call->given;
  for (int i = 0; i < interface->count; i++) {
    const Argument *argument = &interface->arguments[i];
    const bool may_lack = argument->optional || (argument->is_output && call->may_allocate);
    if (!may_lack && (!given[i] || given[i] == Py_None)) return false;
    if (argument->items < 0) {
      if (!read_leaf(argument, given[i], value++, call)) return false;
    } else {
      if (!read_list(argument, given[i], value, call)) return false;
      value += argument->items;
    }
  }
  return fold_leading_axes(interface, call) && read_stream(reserved.stream, needs_stream, call);
}

void release_call(Call *call) {
  for (int i = 0; i < call->array_count; i++) Py_DECREF(call->arrays[i].object);
}

/* Takes the leaves as binding.py has read and folded them. */
bool read_plain_values(const Interface *interface, PyObject *values, Call *call) {
  if (PyTuple_Size(values) != interface->leaves) return decline();
  call->values = call->given;
  call->omits_outputs = call->may_allocate = false;
  call->new_count = 0;
  for (int i = 0; i < interface->leaves; i++) {
    PyObject *object = PyTuple_GetItem(values, i);
    if (object == Py_None)
      call->given[i].kind = ABSENT;
    else if (PyLong_CheckExact(object) || PyFloat_CheckExact(object)) {
      if (!read_number(object, &call->given[i])) return false;
    } else if (!read_raw_tensor(object, &call->given[i]))
      return false;
  }
  return true;
}
