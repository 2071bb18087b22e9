/* Reads a framework's arrays through DLPack's exchange table, and torch's faster still. */
#include "launcher.h"

/* ---- DLPack's ABI ---- */

enum { DL_CUDA = 2, DL_INT = 0, DL_FP4 = 17, DTYPE_FP4 = 17, DTYPE_I4 = 18 };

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

/* torch's stable C functions. Each takes the address of a C++ tensor, and returns 0 if it can. */
typedef struct {
  int32_t (*dtype)(const void *, int32_t *);
  int32_t (*rank)(const void *, int64_t *);
  int32_t (*address)(const void *, uint64_t *);
  int32_t (*shape)(const void *, const int64_t **);
  int32_t (*strides)(const void *, const int64_t **);
  int32_t (*offset)(const void *, int64_t *);
  int32_t (*storage_bytes)(const void *, int64_t *);
  int32_t (*device)(const void *, int32_t *);
} Getters;

enum { MAX_ARRAY_TYPES = 64, MAX_TRUSTED_KEYS = 8, MAX_TORCH_DTYPES = 64 };

/* The getters are trusted only for dispatch keys and dtypes on which they have matched DLPack. */
struct ArrayType {
  PyTypeObject *type;
  const ExchangeTable *table;
  PyObject *vet, *mark_written; /* From here to `get` is torch_layout.py's Layout. */
  Py_ssize_t tensor_offset, keys_offset;
  unsigned long long negation_key;
  Py_ssize_t autograd_offset, counter_offset, version_offset;
  bool (*grad_mode_is_enabled)(void);
  PyObject *forward_ad;
  Getters get;
  int trusted_count;
  uint64_t trusted_keys[MAX_TRUSTED_KEYS];
  uint8_t dtype_numbers[MAX_TORCH_DTYPES];
};

static ArrayType array_types[MAX_ARRAY_TYPES];
static int array_type_count;
static PyObject *name_requires_grad, *name_current_level;

int arrays_init(void) {
  name_requires_grad = PyUnicode_InternFromString("requires_grad");
  name_current_level = PyUnicode_InternFromString("_current_level");
  return PyErr_Occurred() ? -1 : 0;
}

ArrayType *find_array_type(PyTypeObject *type) {
  for (int i = 0; i < array_type_count; i++)
    if (array_types[i].type == type) return &array_types[i];
  return NULL;
}

PyObject *register_array_type(PyObject *module, PyObject *args) {
  (void)module;
  ArrayType entry = {0};
  unsigned long long table, grad_mode, get[8];
  if (!PyArg_ParseTuple(args, "O!KOOnnKnnnKO(KKKKKKKK)", &PyType_Type, &entry.type, &table,
                        &entry.vet, &entry.mark_written, &entry.tensor_offset, &entry.keys_offset,
                        &entry.negation_key, &entry.autograd_offset, &entry.counter_offset,
                        &entry.version_offset, &grad_mode, &entry.forward_ad, &get[0], &get[1],
                        &get[2], &get[3], &get[4], &get[5], &get[6], &get[7]))
    return NULL;
  if (array_type_count < MAX_ARRAY_TYPES && !find_array_type(entry.type)) {
    Py_INCREF((PyObject *)entry.type);
    Py_INCREF(entry.vet);
    Py_INCREF(entry.mark_written);
    Py_INCREF(entry.forward_ad);
    entry.grad_mode_is_enabled = (bool (*)(void))(uintptr_t)grad_mode;
    entry.table = (const ExchangeTable *)(uintptr_t)table;
    memcpy(&entry.get, get, sizeof get);
    array_types[array_type_count++] = entry;
  }
  Py_RETURN_NONE;
}

bool same_framework(const ArrayType *a, const ArrayType *b) { return a->table == b->table; }

bool current_stream(const ArrayType *type, int64_t device, void **stream) {
  return !type->table->current_stream(DL_CUDA, (int32_t)device, stream) || decline();
}

/* The numbers of dtypes.py, or 0. */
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
  if (tensor->bits == 4 && tensor->lanes == 2)
    return tensor->code == DL_FP4 ? DTYPE_FP4 : tensor->code == DL_INT ? DTYPE_I4 : 0;
  if (tensor->code > 14 || tensor->bits > 64 || tensor->bits % 8 || tensor->lanes != 1) return 0;
  return by_code_and_bytes[tensor->code][tensor->bits / 8];
}

static bool unpack_pairs(Value *value, int rank) {
  int packed = -1, units = 0;
  for (int axis = 0; axis < rank; axis++)
    if (value->strides[axis] == 1) packed = axis, units++;
  if (!units || (units > 1 && (packed != rank - 1 || value->shape[packed] != 1))) return false;
  for (int axis = 0; axis < rank; axis++) {
    int64_t *doubled = axis == packed ? &value->shape[axis] : &value->strides[axis];
    if (__builtin_mul_overflow(*doubled, 2, doubled)) return false;
  }
  return true;
}

static void fill(Value *value, int dtype, int rank, int device, const int64_t *shape,
                 const int64_t *strides) {
  value->kind = dtype * KINDS_PER_DTYPE + rank;
  value->read_only = false;
  value->device = device;
  for (int axis = 0; axis < rank; axis++) {
    value->shape[axis] = shape[axis];
    value->strides[axis] = strides[axis];
  }
}

static bool read_by_dlpack(const ArrayType *type, PyObject *array, Value *value) {
  DLTensor tensor;
  if (type->table->borrow(array, &tensor)) return decline();
  int dtype = dtype_number(&tensor);
  if (!dtype || tensor.device_type != DL_CUDA || (uint32_t)tensor.rank > MAX_RANK ||
      (tensor.rank && !tensor.strides))
    return false;
  fill(value, dtype, tensor.rank, tensor.device_id, tensor.shape, tensor.strides);
  value->address = tensor.data ? tensor.data + tensor.byte_offset : 0;
  return tensor.lanes == 1 || unpack_pairs(value, tensor.rank);
}

static bool read_by_getters(const Getters *get, const void *tensor, int dtype, Value *value) {
  int64_t rank;
  int32_t device;
  const int64_t *shape, *strides;
  if (!dtype || get->rank(tensor, &rank) || rank > MAX_RANK || get->shape(tensor, &shape) ||
      get->strides(tensor, &strides) || get->device(tensor, &device) ||
      get->address(tensor, &value->address))
    return false;
  fill(value, dtype, (int)rank, device, shape, strides);
  return true;
}

static bool same_value(const Value *a, const Value *b) {
  const size_t bytes = (size_t)(a->kind % KINDS_PER_DTYPE) * sizeof(int64_t);
  return a->kind == b->kind && a->device == b->device && a->address == b->address &&
         !memcmp(a->shape, b->shape, bytes) && !memcmp(a->strides, b->strides, bytes);
}

/* A C++ tensor, which is the address of its TensorImpl. */
typedef const char *const *TorchTensor;

static TorchTensor torch_tensor(const ArrayType *type, PyObject *array) {
  return (TorchTensor)((const char *)array + type->tensor_offset);
}

static bool read_torch(ArrayType *type, PyObject *array, TorchTensor tensor, Value *value) {
  const uint64_t keys = *(const uint64_t *)(*tensor + type->keys_offset);
  int32_t dtype;
  if (keys & type->negation_key || type->get.dtype(tensor, &dtype) ||
      (uint32_t)dtype >= MAX_TORCH_DTYPES)
    return false;
  bool trusted = false;
  for (int i = 0; i < type->trusted_count; i++) trusted |= type->trusted_keys[i] == keys;
  if (trusted && read_by_getters(&type->get, tensor, type->dtype_numbers[dtype], value))
    return true;

  if (!read_by_dlpack(type, array, value)) return false;
  const int number = (int)(value->kind / KINDS_PER_DTYPE);
  Value second;
  if (element_bits(value) >= 8 && read_by_getters(&type->get, tensor, number, &second) &&
      same_value(value, &second)) {
    type->dtype_numbers[dtype] = (uint8_t)number;
    if (!trusted && type->trusted_count < MAX_TRUSTED_KEYS)
      type->trusted_keys[type->trusted_count++] = keys;
  }
  return true;
}

/* Storage can be freed or shrunk under its views, which keep their shapes. */
static bool fits_storage(const Getters *get, TorchTensor tensor, const Value *value) {
  int64_t offset, bytes, span = 1;
  if (get->offset(tensor, &offset) || get->storage_bytes(tensor, &bytes)) return false;
  for (uint64_t axis = 0; axis < (uint64_t)value->kind % KINDS_PER_DTYPE; axis++) {
    if (!value->shape[axis]) return true;
    span += (value->shape[axis] - 1) * value->strides[axis];
  }
  const int size = element_bits(value);
  offset *= (size + 7) / 8; /* torch counts fp4 in pairs. */
  return value->address != (uint64_t)offset && offset + (span * size + 7) / 8 <= bytes;
}

static bool call_with(PyObject *function, PyObject *array) {
  if (function == Py_None) return true;
  PyObject *result = PyObject_CallFunctionObjArgs(function, array, NULL);
  Py_XDECREF(result);
  return result;
}

static bool needs_no_gradient(const ArrayType *type, PyObject *array, TorchTensor tensor) {
  if (!*(void *const *)(*tensor + type->autograd_offset)) return true;
  PyObject *level = PyDict_GetItem(PyModule_GetDict(type->forward_ad), name_current_level);
  if (!level || PyLong_AsLong(level) >= 0) return call_with(type->vet, array) || decline();
  if (!type->grad_mode_is_enabled()) return true;
  PyObject *requires_grad = PyObject_GetAttr(array, name_requires_grad);
  Py_XDECREF(requires_grad);
  return requires_grad == Py_False || decline();
}

bool read_array(ArrayType *type, PyObject *array, bool check_gradients, Value *value) {
  if (!type->tensor_offset)
    return call_with(type->vet, array) ? read_by_dlpack(type, array, value) : decline();
  const TorchTensor tensor = torch_tensor(type, array);
  return *tensor && read_torch(type, array, tensor, value) &&
         fits_storage(&type->get, tensor, value) &&
         (!check_gradients || needs_no_gradient(type, array, tensor));
}

bool mark_written(const ArrayType *type, PyObject *array) {
  if (!type->tensor_offset) return call_with(type->mark_written, array);
  char *counter = *(char *const *)(*torch_tensor(type, array) + type->counter_offset);
  if (counter) __atomic_add_fetch((uint32_t *)(counter + type->version_offset), 1, __ATOMIC_RELAXED);
  return true;
}
