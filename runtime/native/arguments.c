/* Binds a call's arguments and reads each into a Value. The twin of _call.py, for the
 * common types only. */
#include "launcher.h"

/* ---- DLPack's ABI ---- */

enum { DL_CUDA = 2, DL_FP4 = 17 };

typedef struct {
  uint64_t data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

typedef struct {
  void *header_and_unused[5];
  int (*borrow)(PyObject *array, DLTensor *out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void **out);
} ExchangeTable;

typedef struct {
  PyTypeObject *type;
  const ExchangeTable *table;
  Py_ssize_t impl_offset, flag_offset; /* see _negation.py */
  uint64_t negation_mask;
} ArrayType;

enum { MAX_ARRAY_TYPES = 64 };
static ArrayType array_types[MAX_ARRAY_TYPES];
static int array_type_count;

static PyObject *tensor_type, *stream_handle;
static PyObject *name_stream, *name_device, *name_options, *name_pdl, *name_packed, *name_is_neg;

int arguments_init(void) {
  name_stream = PyUnicode_InternFromString("stream");
  name_device = PyUnicode_InternFromString("device");
  name_options = PyUnicode_InternFromString("options");
  name_pdl = PyUnicode_InternFromString("pdl");
  name_packed = PyUnicode_InternFromString("_packed");
  name_is_neg = PyUnicode_InternFromString("is_neg");
  return PyErr_Occurred() ? -1 : 0;
}

void arguments_connect(PyObject *new_tensor_type, PyObject *new_stream_handle) {
  tensor_type = Py_NewRef(new_tensor_type);
  stream_handle = Py_NewRef(new_stream_handle);
}

static const ArrayType *find_array_type(PyTypeObject *type) {
  for (int i = 0; i < array_type_count; i++)
    if (array_types[i].type == type) return &array_types[i];
  return NULL;
}

PyObject *register_array_type(PyObject *module, PyObject *args) {
  (void)module;
  ArrayType entry;
  unsigned long long table, mask;
  if (!PyArg_ParseTuple(args, "O!KnnK", &PyType_Type, &entry.type, &table, &entry.impl_offset,
                        &entry.flag_offset, &mask))
    return NULL;
  if (array_type_count < MAX_ARRAY_TYPES && !find_array_type(entry.type)) {
    Py_INCREF((PyObject *)entry.type);
    entry.table = (const ExchangeTable *)(uintptr_t)table;
    entry.negation_mask = mask;
    array_types[array_type_count++] = entry;
  }
  Py_RETURN_NONE;
}

static bool decline(void) {
  PyErr_Clear();
  return false;
}

/* The numbers of _dtypes.py, or 0. */
static int dtype_number(const DLTensor *tensor) {
  static const uint8_t by_code_and_bytes[][9] = {
      [0] = {[1] = 2, [2] = 3, [4] = 4, [8] = 5},
      [1] = {[1] = 6, [2] = 7, [4] = 8, [8] = 9},
      [2] = {[2] = 10, [4] = 12, [8] = 13},
      [4] = {[2] = 11},
      [6] = {[1] = 1},
      [10] = {[1] = 14},
      [12] = {[1] = 15},
      [14] = {[1] = 16},
  };
  if (tensor->code == DL_FP4) return tensor->bits == 4 && tensor->lanes == 2 ? 17 : 0;
  if (tensor->code > 14 || tensor->bits > 64 || tensor->bits % 8 || tensor->lanes != 1) return 0;
  return by_code_and_bytes[tensor->code][tensor->bits / 8];
}

static bool unpack_pairs(Value *value, int rank) {
  int packed = rank - 1;
  while (packed >= 0 && value->strides[packed] != 1) packed--;
  if (packed < 0) return false;
  for (int axis = 0; axis < rank; axis++) {
    int64_t *doubled = axis == packed ? &value->shape[axis] : &value->strides[axis];
    if (__builtin_mul_overflow(*doubled, 2, doubled)) return false;
  }
  return true;
}

static bool may_be_negated(const ArrayType *type, PyObject *array) {
  if (type->impl_offset < 0) {
    PyObject *answer = PyObject_CallMethodObjArgs(array, name_is_neg, NULL);
    Py_XDECREF(answer);
    return answer != Py_False;
  }
  if (!type->negation_mask) return false;
  const char *impl = *(const char **)((const char *)array + type->impl_offset);
  return !impl || (*(const uint64_t *)(impl + type->flag_offset) & type->negation_mask);
}

static bool read_array(const ArrayType *type, PyObject *array, Value *value) {
  DLTensor tensor;
  if (may_be_negated(type, array) || type->table->borrow(array, &tensor)) return decline();
  int dtype = dtype_number(&tensor);
  if (!dtype || tensor.device_type != DL_CUDA || (uint32_t)tensor.rank > MAX_RANK ||
      (tensor.rank && !tensor.strides))
    return false;
  value->kind = dtype * KINDS_PER_DTYPE + tensor.rank;
  value->read_only = false;
  value->device = tensor.device_id;
  value->address = tensor.data ? tensor.data + tensor.byte_offset : 0;
  for (int axis = 0; axis < tensor.rank; axis++) {
    value->shape[axis] = tensor.shape[axis];
    value->strides[axis] = tensor.strides[axis];
  }
  return tensor.lanes == 1 || unpack_pairs(value, tensor.rank);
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

typedef struct {
  const ExchangeTable *table;
  bool several;
} StreamSource;

static bool read_leaf(const Argument *argument, PyObject *object, Value *value, Call *call,
                      StreamSource *source) {
  if (!object || object == Py_None) {
    value->kind = ABSENT;
    return true;
  }
  PyTypeObject *type = Py_TYPE(object);
  if (type == &PyFloat_Type || type == &PyLong_Type || type == &PyBool_Type)
    return argument->takes_number && read_number(object, value);
  if (!argument->takes_tensor) return false;
  const ArrayType *array_type = find_array_type(type);
  if (array_type) {
    if (!read_array(array_type, object, value)) return false;
    source->several |= source->table && source->table != array_type->table;
    source->table = array_type->table;
  } else if ((PyObject *)type != tensor_type || !read_raw_tensor(object, value)) {
    return false;
  }
  if (call->device == NO_DEVICE) call->device = value->device;
  return value->device == call->device || value->device == NO_DEVICE;
}

static bool read_list(const Argument *argument, PyObject *list, Value *values, Call *call,
                      StreamSource *source) {
  Py_ssize_t length = 0;
  if (list && list != Py_None) {
    if (!PyList_CheckExact(list) && !PyTuple_CheckExact(list)) return false;
    if ((length = PySequence_Size(list)) > argument->items) return false;
  }
  for (int i = 0; i < argument->items; i++) {
    PyObject *item = i < length ? PySequence_GetItem(list, i) : Py_NewRef(Py_None);
    bool read = item && read_leaf(argument, item, &values[i], call, source);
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

static bool read_device_and_options(const Reserved *reserved, Call *call) {
  if (reserved->device && reserved->device != Py_None) {
    if (!PyLong_CheckExact(reserved->device)) return false;
    if ((call->device = PyLong_AsLong(reserved->device)) < 0) return decline();
  }
  if (reserved->options && reserved->options != Py_None) {
    if (!PyDict_CheckExact(reserved->options) || PyDict_Size(reserved->options) != 1) return false;
    PyObject *pdl = PyDict_GetItem(reserved->options, name_pdl);
    if (pdl != Py_True && pdl != Py_False) return false;
    call->pdl &= pdl == Py_True;
  }
  return true;
}

static bool read_stream(PyObject *stream, const StreamSource *source, Call *call) {
  if (!stream || stream == Py_None) {
    if (!source->table || source->several) return false;
    return !source->table->current_stream(DL_CUDA, (int32_t)call->device, &call->stream) ||
           decline();
  }
  PyObject *handle = PyLong_CheckExact(stream)
                         ? Py_NewRef(stream)
                         : PyObject_CallFunctionObjArgs(stream_handle, stream, NULL);
  if (!handle) return decline();
  call->stream = (void *)(uintptr_t)PyLong_AsUnsignedLongLong(handle);
  Py_DECREF(handle);
  return !PyErr_Occurred() || decline();
}

bool read_call(const Interface *interface, PyObject *const *args, Py_ssize_t count,
               PyObject *names, bool needs_stream, Call *call) {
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
  if (names && !read_device_and_options(&reserved, call)) return false;
  StreamSource source = {NULL, false};
  Value *value = call->values;
  for (int i = 0; i < interface->count; i++) {
    const Argument *argument = &interface->arguments[i];
    if (!argument->optional && (!given[i] || given[i] == Py_None)) return false;
    if (argument->items < 0) {
      if (!read_leaf(argument, given[i], value++, call, &source)) return false;
    } else {
      if (!read_list(argument, given[i], value, call, &source)) return false;
      value += argument->items;
    }
  }
  return !needs_stream || read_stream(reserved.stream, &source, call);
}

/* Takes the leaves as _call.py has read them. */
bool read_plain_values(const Interface *interface, PyObject *values, Call *call) {
  if (PyTuple_Size(values) != interface->leaves) return decline();
  for (int i = 0; i < interface->leaves; i++) {
    PyObject *object = PyTuple_GetItem(values, i);
    if (object == Py_None)
      call->values[i].kind = ABSENT;
    else if (PyLong_CheckExact(object) || PyFloat_CheckExact(object)) {
      if (!read_number(object, &call->values[i])) return false;
    } else if (!read_raw_tensor(object, &call->values[i]))
      return false;
  }
  return true;
}
