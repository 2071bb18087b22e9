/* Reads a framework's arrays through DLPack's exchange table, unless there is a quicker way. */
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

struct ExchangeTable {
  void *header_and_unused[5];
  int (*borrow)(PyObject *array, DLTensor *out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void **out);
};

enum { MAX_ARRAY_TYPES = 64 };

static ArrayType array_types[MAX_ARRAY_TYPES];
static int array_type_count;

ArrayType *find_array_type(PyTypeObject *type) {
  for (int i = 0; i < array_type_count; i++)
    if (array_types[i].type == type) return &array_types[i];
  return NULL;
}

/* NULL where it is known already, or there is no room. Python reads those past the limit. */
ArrayType *add_array_type(PyTypeObject *type, const ExchangeTable *table) {
  if (array_type_count == MAX_ARRAY_TYPES || find_array_type(type)) return NULL;
  Py_INCREF((PyObject *)type);
  array_types[array_type_count] = (ArrayType){.type = type, .table = table};
  return &array_types[array_type_count++];
}

PyObject *register_array_type(PyObject *module, PyObject *args) {
  (void)module;
  PyTypeObject *type;
  unsigned long long table;
  if (!PyArg_ParseTuple(args, "O!K", &PyType_Type, &type, &table)) return NULL;
  add_array_type(type, (const ExchangeTable *)(uintptr_t)table);
  Py_RETURN_NONE;
}

bool current_stream(const ArrayType *type, int64_t device, void **stream) {
  if (!type->table) return cupy_stream(type, device, stream);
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

void fill_tensor(Value *value, int dtype, int rank, int device, const int64_t *shape,
                 const int64_t *strides) {
  value->kind = dtype * KINDS_PER_DTYPE + rank;
  value->read_only = false;
  value->device = device;
  for (int axis = 0; axis < rank; axis++) {
    value->shape[axis] = shape[axis];
    value->strides[axis] = strides[axis];
  }
}

bool read_by_dlpack(const ArrayType *type, PyObject *array, Value *value) {
  DLTensor tensor;
  if (type->table->borrow(array, &tensor)) return decline();
  int dtype = dtype_number(&tensor);
  if (!dtype || tensor.device_type != DL_CUDA || (uint32_t)tensor.rank > MAX_RANK ||
      (tensor.rank && !tensor.strides))
    return false;
  fill_tensor(value, dtype, tensor.rank, tensor.device_id, tensor.shape, tensor.strides);
  value->address = tensor.data ? tensor.data + tensor.byte_offset : 0;
  return tensor.lanes == 1 || unpack_pairs(value, tensor.rank);
}

bool read_array(ArrayType *type, PyObject *array, bool check_gradients, Value *value) {
  if (type->torch) return read_torch(type, array, check_gradients, value);
  return type->table ? read_by_dlpack(type, array, value) : read_cupy(type, array, value);
}
