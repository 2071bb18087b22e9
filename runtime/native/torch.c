/* Reads torch's tensors in place, where torch_layout.py has found how. */
#include "launcher.h"

static PyObject *name_requires_grad, *name_current_level;

int torch_init(void) {
  name_requires_grad = PyUnicode_InternFromString("requires_grad");
  name_current_level = PyUnicode_InternFromString("_current_level");
  return PyErr_Occurred() ? -1 : 0;
}

PyObject *register_torch_type(PyObject *module, PyObject *args) {
  (void)module;
  PyTypeObject *type;
  TorchLayout found = {0}, *kept;
  unsigned long long table, grad_mode, get[2];
  int is_plain;
  if (!PyArg_ParseTuple(args, "O!KpOO!OOnnKnnnnnnnnnnKO(KK)", &PyType_Type, &type, &table, &is_plain,
                        &found.empty, &PyTuple_Type, &found.dtypes, &found.vet, &found.mark_written,
                        &found.tensor_offset, &found.keys_offset, &found.negation_key,
                        &found.autograd_offset, &found.counter_offset, &found.version_offset,
                        &found.dtype_offset, &found.rank_offset, &found.shape_offset,
                        &found.strides_offset, &found.start_offset, &found.storage_offset,
                        &found.storage_bytes_offset, &grad_mode, &found.forward_ad, &get[0],
                        &get[1]))
    return NULL;
  if (!(kept = malloc(sizeof *kept))) return PyErr_NoMemory();
  ArrayType *entry = add_array_type(type, (const ExchangeTable *)(uintptr_t)table);
  if (!entry) {
    free(kept);
    Py_RETURN_NONE;
  }
  Py_INCREF(args); /* It keeps every object of the layout alive. */
  found.grad_mode_is_enabled = (bool (*)(void))(uintptr_t)grad_mode;
  memcpy(&found.get, get, sizeof get);
  *kept = found;
  entry->torch = kept;
  entry->is_plain_torch = is_plain;
  Py_RETURN_NONE;
}

static bool same_value(const Value *a, const Value *b) {
  const size_t bytes = (size_t)(a->kind % KINDS_PER_DTYPE) * sizeof(int64_t);
  return a->kind == b->kind && a->device == b->device && a->address == b->address &&
         !memcmp(a->shape, b->shape, bytes) && !memcmp(a->strides, b->strides, bytes);
}

/* A C++ tensor, which is the address of its TensorImpl. */
typedef const char *const *TorchTensor;

static TorchTensor torch_tensor(const TorchLayout *torch, PyObject *array) {
  return (TorchTensor)((const char *)array + torch->tensor_offset);
}

#define FIELD(type, object, offset) (*(type const *)((object) + (offset)))

/* The address is asked for, since torch may have to copy a shared storage or refuse a dead one. */
static bool read_in_place(const TorchLayout *torch, TorchTensor tensor, int dtype, Value *value) {
  const uint64_t rank = FIELD(uint64_t, *tensor, torch->rank_offset);
  const uint64_t room = (uint64_t)(torch->strides_offset - torch->shape_offset) / sizeof(int64_t);
  int32_t device;
  if (!dtype || rank > room || rank > MAX_RANK || torch->get.device(tensor, &device) ||
      torch->get.address(tensor, &value->address))
    return false;
  fill_tensor(value, dtype, (int)rank, device, &FIELD(int64_t, *tensor, torch->shape_offset),
              &FIELD(int64_t, *tensor, torch->strides_offset));
  return true;
}

__attribute__((noinline)) static bool read_and_learn(const ArrayType *type, PyObject *array,
                                                     uint64_t keys, int dtype, bool trusted,
                                                     Value *value) {
  TorchLayout *torch = type->torch;
  if (!read_by_dlpack(type, array, value)) return false;
  const int number = (int)(value->kind / KINDS_PER_DTYPE);
  Value second;
  if (element_bits(value) >= 8 && read_in_place(torch, torch_tensor(torch, array), number, &second) &&
      same_value(value, &second)) {
    torch->dtype_numbers[dtype] = (uint8_t)number;
    if (!trusted && torch->trusted_count < MAX_TRUSTED_KEYS)
      torch->trusted_keys[torch->trusted_count++] = keys;
  }
  return true;
}

static bool read_layout(const ArrayType *type, PyObject *array, TorchTensor tensor, Value *value) {
  const TorchLayout *torch = type->torch;
  const uint64_t keys = FIELD(uint64_t, *tensor, torch->keys_offset);
  const uint16_t dtype = FIELD(uint16_t, *tensor, torch->dtype_offset);
  if (keys & torch->negation_key || dtype >= MAX_TORCH_DTYPES) return false;
  bool trusted = false;
  for (int i = 0; i < torch->trusted_count && !trusted; i++) trusted = torch->trusted_keys[i] == keys;
  return (trusted && read_in_place(torch, tensor, torch->dtype_numbers[dtype], value)) ||
         read_and_learn(type, array, keys, dtype, trusted, value);
}

/* Storage can be freed or shrunk under its views, which keep their shapes. */
static bool fits_storage(const TorchLayout *torch, TorchTensor tensor, const Value *value) {
  const char *storage = FIELD(char *, *tensor, torch->storage_offset);
  if (!storage) return false;
  int64_t span = 1;
  for (int axis = 0; axis < rank_of(value); axis++) {
    if (!value->shape[axis]) return true;
    span += (value->shape[axis] - 1) * value->strides[axis];
  }
  const int size = element_bits(value);
  /* torch counts fp4 in pairs. */
  const int64_t start = FIELD(int64_t, *tensor, torch->start_offset) * ((size + 7) / 8);
  return value->address != (uint64_t)start &&
         start + (span * size + 7) / 8 <= FIELD(int64_t, storage, torch->storage_bytes_offset);
}

static bool call_with(PyObject *function, PyObject *array) {
  PyObject *result = PyObject_CallFunctionObjArgs(function, array, NULL);
  Py_XDECREF(result);
  return result;
}

static bool needs_no_gradient(const TorchLayout *torch, PyObject *array, TorchTensor tensor) {
  if (!*(void *const *)(*tensor + torch->autograd_offset)) return true;
  PyObject *level = PyDict_GetItem(PyModule_GetDict(torch->forward_ad), name_current_level);
  if (!level || PyLong_AsLong(level) >= 0) return call_with(torch->vet, array) || decline();
  if (!torch->grad_mode_is_enabled()) return true;
  PyObject *requires_grad = PyObject_GetAttr(array, name_requires_grad);
  Py_XDECREF(requires_grad);
  return requires_grad == Py_False || decline();
}

bool read_torch(ArrayType *type, PyObject *array, bool check_gradients, Value *value) {
  const TorchLayout *torch = type->torch;
  if (!torch->tensor_offset)
    return call_with(torch->vet, array) ? read_by_dlpack(type, array, value) : decline();
  const TorchTensor tensor = torch_tensor(torch, array);
  return *tensor && read_layout(type, array, tensor, value) &&
         fits_storage(torch, tensor, value) &&
         (!check_gradients || needs_no_gradient(torch, array, tensor));
}

bool mark_written(const TorchLayout *torch, PyObject *array) {
  if (!torch->tensor_offset) return call_with(torch->mark_written, array);
  char *counter = *(char *const *)(*torch_tensor(torch, array) + torch->counter_offset);
  if (counter) __atomic_add_fetch((uint32_t *)(counter + torch->version_offset), 1, __ATOMIC_RELAXED);
  return true;
}
