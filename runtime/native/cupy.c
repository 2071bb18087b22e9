/* Reads CuPy's arrays, which have no exchange table. cupy_arrays.py is its twin. */
#include "launcher.h"

static PyObject *name_data, *name_ptr, *name_device_id, *name_dtype, *name_shape, *name_strides;

int cupy_init(void) {
  name_data = PyUnicode_InternFromString("data");
  name_ptr = PyUnicode_InternFromString("ptr");
  name_device_id = PyUnicode_InternFromString("device_id");
  name_dtype = PyUnicode_InternFromString("dtype");
  name_shape = PyUnicode_InternFromString("shape");
  name_strides = PyUnicode_InternFromString("strides");
  return PyErr_Occurred() ? -1 : 0;
}

PyObject *register_cupy_type(PyObject *module, PyObject *args) {
  (void)module;
  PyTypeObject *type;
  PyObject *get_current_stream, *dtype_numbers;
  if (!PyArg_ParseTuple(args, "O!OO!", &PyType_Type, &type, &get_current_stream, &PyDict_Type,
                        &dtype_numbers))
    return NULL;
  ArrayType *entry = add_array_type(type, NULL);
  if (entry) {
    entry->get_current_stream = Py_NewRef(get_current_stream);
    entry->dtype_numbers = Py_NewRef(dtype_numbers);
  }
  Py_RETURN_NONE;
}

/* No address, device or extent is negative, so -1 stands for any failure. */
static int64_t natural_attribute(PyObject *owner, PyObject *name) {
  PyObject *number = owner ? PyObject_GetAttr(owner, name) : NULL;
  const int64_t value = number ? PyLong_AsLongLong(number) : -1;
  Py_XDECREF(number);
  return value;
}

/* Returns how many there are, or -1. */
static int read_axes(PyObject *array, PyObject *name, int64_t *numbers) {
  PyObject *tuple = PyObject_GetAttr(array, name);
  Py_ssize_t count = tuple ? PyTuple_Size(tuple) : -1;
  if (count > MAX_RANK) count = -1;
  for (Py_ssize_t i = 0; i < count; i++)
    if ((numbers[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i))) == -1 && PyErr_Occurred())
      count = -1;
  Py_XDECREF(tuple);
  return (int)count;
}

__attribute__((noinline)) bool read_cupy(const ArrayType *type, PyObject *array, Value *value) {
  PyObject *dtype = PyObject_GetAttr(array, name_dtype);
  PyObject *number = dtype ? PyDict_GetItem(type->dtype_numbers, dtype) : NULL;
  Py_XDECREF(dtype);
  if (!number) return decline();
  value->kind = PyLong_AsLong(number) * KINDS_PER_DTYPE;
  PyObject *memory = PyObject_GetAttr(array, name_data);
  const int64_t address = natural_attribute(memory, name_ptr);
  value->device = address < 0 ? -1 : natural_attribute(memory, name_device_id);
  Py_XDECREF(memory);
  const int rank = value->device < 0 ? -1 : read_axes(array, name_shape, value->shape);
  if (rank < 0 || read_axes(array, name_strides, value->strides) != rank) return decline();
  value->kind += rank;
  value->address = (uint64_t)address;
  value->read_only = false;
  const int size = element_bits(value) / 8;
  for (int axis = 0; axis < rank; axis++) {
    if (value->strides[axis] & (size - 1)) return false;
    value->strides[axis] >>= __builtin_ctz((unsigned)size);
  }
  return true;
}

bool cupy_stream(const ArrayType *type, int64_t device, void **stream) {
  PyObject *ordinal = PyLong_FromLongLong(device);
  PyObject *current =
      ordinal ? PyObject_CallFunctionObjArgs(type->get_current_stream, ordinal, NULL) : NULL;
  const int64_t handle = natural_attribute(current, name_ptr);
  Py_XDECREF(ordinal);
  Py_XDECREF(current);
  *stream = (void *)(uintptr_t)handle;
  return handle >= 0 || decline();
}
