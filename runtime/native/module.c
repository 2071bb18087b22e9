/* The extension module, and Launcher: the base class of Router, and so of Kernel. */
#include "launcher.h"

#include <structmember.h>

Driver driver;
static bool halted;
static PyObject *call_in_python, *supports_in_python; /* the names of those methods */

#define HAVE_VECTORCALL (1UL << 11)
#define ARGUMENT_COUNT(flagged) ((Py_ssize_t)((flagged) & (SIZE_MAX >> 1)))

/* Calls a method with a tuple and a dict; or, with no method, the object itself with their items. */
static PyObject *hand_to_python(PyObject *object, PyObject *method, PyObject *const *args,
                                Py_ssize_t count, PyObject *names) {
  PyObject *positional = PyTuple_New(count), *named = PyDict_New(), *result = NULL;
  bool built = positional && named;
  for (Py_ssize_t i = 0; built && i < count; i++)
    PyTuple_SetItem(positional, i, Py_NewRef(args[i]));
  for (Py_ssize_t i = 0; built && names && i < PyTuple_Size(names); i++)
    built = !PyDict_SetItem(named, PyTuple_GetItem(names, i), args[count + i]);
  if (built)
    result = method ? PyObject_CallMethodObjArgs(object, method, positional, named, NULL)
                    : PyObject_Call(object, positional, named);
  Py_XDECREF(positional);
  Py_XDECREF(named);
  return result;
}

static PyObject *launcher_vectorcall(PyObject *object, PyObject *const *args, size_t flagged_count,
                                     PyObject *names) {
  Launcher *self = (Launcher *)object;
  const Py_ssize_t count = ARGUMENT_COUNT(flagged_count);
  PyObject *result = take_call(self, args, count, names, FROM_A_DIRECT_CALL);
  if (result || PyErr_Occurred()) return result;
  return hand_to_python(object, call_in_python, args, count, names);
}

/* The first argument is a Shortcut, which torch/_shortcut.py explains. */
static PyObject *launcher_as_operator(Launcher *self, PyObject *const *args, Py_ssize_t count,
                                      PyObject *names) {
  if (!count || PyTuple_Size(args[0]) != 3) return PyErr_Format(PyExc_TypeError, "no Shortcut");
  PyObject *observers = PyTuple_GetItem(args[0], 1), *result = NULL;
  int observed = 0;
  for (Py_ssize_t i = 0, total = PyTuple_Size(observers); !observed && i < total; i++) {
    PyObject *answer = PyObject_CallNoArgs(PyTuple_GetItem(observers, i));
    observed = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
  }
  if (!observed)
    result = take_call(self, args + 1, count - 1, names, PyLong_AsLong(PyTuple_GetItem(args[0], 0)));
  if (result || PyErr_Occurred()) return result;
  return hand_to_python(PyTuple_GetItem(args[0], 2), NULL, args + 1, count - 1, names);
}

static PyObject *launcher_call(PyObject *object, PyObject *args, PyObject *kwargs) {
  PyObject *flat[MAX_LEAVES], *names = NULL, *name, *value;
  const Py_ssize_t count = PyTuple_Size(args), named = kwargs ? PyDict_Size(kwargs) : 0;
  if (count + named > MAX_LEAVES)
    return named ? PyObject_CallMethod(object, "_call_in_python", "OO", args, kwargs)
                 : PyObject_CallMethod(object, "_call_in_python", "O{}", args);
  flat[0] = NULL;
  for (Py_ssize_t i = 0; i < count; i++) flat[i] = PyTuple_GetItem(args, i);
  if (named && !(names = PyTuple_New(named))) return NULL;
  for (Py_ssize_t position = 0, i = 0; named && PyDict_Next(kwargs, &position, &name, &value);) {
    PyTuple_SetItem(names, i, Py_NewRef(name));
    flat[count + i++] = value;
  }
  PyObject *result = launcher_vectorcall(object, flat, (size_t)count, names);
  Py_XDECREF(names);
  return result;
}

static PyObject *launcher_supports(Launcher *self, PyObject *const *args, Py_ssize_t count,
                                   PyObject *names) {
  Outcome outcome = judge_call(self, args, count, names);
  if (outcome == TAKEN) Py_RETURN_TRUE;
  if (outcome == MISSED && !(*self->python_call_bits & MISSES_IN_PYTHON)) Py_RETURN_FALSE;
  return hand_to_python((PyObject *)self, supports_in_python, args, count, names);
}

static PyObject *launcher_launch(Launcher *self, PyObject *args) {
  Call call;
  PyObject *values;
  unsigned long long stream;
  int device, pdl;
  if (!PyArg_ParseTuple(args, "O!Kip", &PyTuple_Type, &values, &stream, &device, &pdl)) return NULL;
  if (!driver.usable || !read_plain_values(&self->interface, values, &call)) Py_RETURN_FALSE;
  call.stream = (void *)(uintptr_t)stream;
  call.device = device;
  call.pdl = pdl;
  Outcome outcome = dispatch(self, &call, true);
  return outcome == FAILED ? NULL : PyBool_FromLong(outcome == TAKEN);
}

static PyObject *launcher_add_route(Launcher *self, PyObject *args, PyObject *kwargs) {
  static char *names[] = {"values",   "stream",           "device",  "cell", "context", "context_id",
                          "candidates", "complete", "needs_no_outputs", "outputs", NULL};
  Call call;
  PyObject *values, *cell, *candidates = NULL;
  const char *outputs = NULL;
  Py_ssize_t output_bytes = 0;
  unsigned long long stream, context, context_id;
  int device, complete = false, needs_no_outputs = false;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O!KiO!KK|O!ppy#", names, &PyTuple_Type, &values,
                                   &stream, &device, &PyList_Type, &cell, &context, &context_id,
                                   &PyList_Type, &candidates, &complete, &needs_no_outputs, &outputs,
                                   &output_bytes))
    return NULL;
  if (!driver.usable || !read_plain_values(&self->interface, values, &call)) Py_RETURN_NONE;
  call.stream = (void *)(uintptr_t)stream;
  call.device = device;
  const uint64_t deciding = deciding_context(&call, current_context());
  const Route head = {.context = (void *)(uintptr_t)context,
                      .context_id = context_id,
                      .complete = complete,
                      .needs_no_outputs = needs_no_outputs,
                      .output_count = output_bytes / (Py_ssize_t)sizeof(Output),
                      .outputs = (const Output *)outputs};
  if (routes_add_cell(&self->routes, &self->interface, cell) ||
      routes_add(&self->routes, &call, deciding, &head, candidates))
    return NULL;
  Py_RETURN_NONE;
}

static bool read_argument(PyObject *description, Argument *argument) {
  const char *kind;
  int optional;
  PyObject *name, *items;
  if (!PyArg_ParseTuple(description, "UspO", &name, &kind, &optional, &items)) return false;
  argument->items = items == Py_None ? -1 : (int)PyLong_AsLong(items);
  argument->optional = optional;
  argument->takes_tensor = strcmp(kind, "scalar") != 0;
  argument->takes_number = !argument->takes_tensor || strcmp(kind, "pointer") == 0;
  argument->written = strcmp(kind, "input") != 0; /* A kernel may write through any pointer. */
  argument->is_output = strcmp(kind, "output") == 0;
  argument->name = Py_NewRef(name);
  PyUnicode_InternInPlace(&argument->name);
  return true;
}

static PyObject *launcher_configure(Launcher *self, PyObject *args) {
  PyObject *layout, *python_calls;
  const char *pairs, *leading;
  Py_ssize_t pair_bytes, leading_bytes;
  int pdl;
  if (!PyArg_ParseTuple(args, "O!y#y#pY", &PyTuple_Type, &layout, &pairs, &pair_bytes, &leading,
                        &leading_bytes, &pdl, &python_calls))
    return NULL;
  Interface *interface = &self->interface;
  if (interface->arguments) return PyErr_Format(PyExc_RuntimeError, "already configured");
  const Py_ssize_t count = PyTuple_Size(layout);
  if (!(interface->arguments = calloc((size_t)count + 1, sizeof(Argument)))) return PyErr_NoMemory();
  self->configuration = Py_NewRef(args);
  interface->leading = (const Leading *)leading;
  interface->leading_count = leading_bytes / (Py_ssize_t)sizeof(Leading);
  interface->pairs = (const Pair *)pairs;
  interface->pair_count = pair_bytes / (Py_ssize_t)sizeof(Pair);
  for (; interface->count < count; interface->count++) {
    Argument *argument = &interface->arguments[interface->count];
    if (!read_argument(PyTuple_GetItem(layout, interface->count), argument)) return NULL;
    interface->leaves += argument->items < 0 ? 1 : argument->items;
  }
  self->pdl = pdl;
  self->python_call_bits = PyByteArray_AsString(python_calls);
  self->vectorcall = launcher_vectorcall;
  Py_RETURN_NONE;
}

static void launcher_dealloc(Launcher *self) {
  PyTypeObject *type = Py_TYPE((PyObject *)self);
  routes_release(&self->routes);
  repeats_release(&self->repeats);
  for (int i = 0; i < self->interface.count; i++) Py_DECREF(self->interface.arguments[i].name);
  free(self->interface.arguments);
  Py_XDECREF(self->configuration);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF((PyObject *)type);
}

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

static PyMethodDef launcher_methods[] = {
    {"supports", METHOD(launcher_supports), METH_FASTCALL | METH_KEYWORDS,
     "Whether a variant takes this call. It needs no stream, and launches nothing."},
    {"_as_operator", METHOD(launcher_as_operator), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"_configure", METHOD(launcher_configure), METH_VARARGS, NULL},
    {"_launch", METHOD(launcher_launch), METH_VARARGS, NULL},
    {"_add_route", METHOD(launcher_add_route), METH_VARARGS | METH_KEYWORDS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef launcher_members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Launcher, vectorcall), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyType_Slot launcher_slots[] = {
    {Py_tp_new, PyType_GenericNew},    {Py_tp_dealloc, launcher_dealloc},
    {Py_tp_call, launcher_call},       {Py_tp_methods, launcher_methods},
    {Py_tp_members, launcher_members}, {0, NULL},
};

static PyType_Spec launcher_spec = {
    "runtime._native.Launcher",
    sizeof(Launcher),
    0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | HAVE_VECTORCALL,
    launcher_slots,
};

static PyObject *connect(PyObject *module, PyObject *args) {
  (void)module;
  unsigned long long entry_points[10];
  PyObject *tensor_type, *stream_handle;
  if (!PyArg_ParseTuple(args, "KKKKKKKKKKOO", &entry_points[0], &entry_points[1], &entry_points[2],
                        &entry_points[3], &entry_points[4], &entry_points[5], &entry_points[6],
                        &entry_points[7], &entry_points[8], &entry_points[9], &tensor_type,
                        &stream_handle))
    return NULL;
  if (!driver.launch) {
    memcpy(&driver, entry_points, sizeof entry_points);
    arguments_connect(tensor_type, stream_handle);
    driver.usable = !halted;
  }
  Py_RETURN_NONE;
}

static PyObject *halt(PyObject *module, PyObject *unused) {
  (void)module, (void)unused;
  halted = true;
  driver.usable = false;
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"connect", connect, METH_VARARGS, "Takes the driver's entry points."},
    {"halt", halt, METH_NOARGS, "Hands every later call to Python, which refuses it."},
    {"make_candidate", make_candidate, METH_VARARGS, "Takes a lowered variant."},
    {"register_number_type", register_number_type, METH_VARARGS, "Takes a type, and int or float."},
    {"register_array_type", register_array_type, METH_VARARGS, "Takes a DLPack exchange table."},
    {"register_torch_type", register_torch_type, METH_VARARGS, "Takes that, and a layout."},
    {"register_cupy_type", register_cupy_type, METH_VARARGS, "Takes CuPy's stream and dtypes."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                 .m_methods = functions};

static bool add_to_module(PyObject *module, const char *name, PyObject *value) {
  int status = PyModule_AddObjectRef(module, name, value);
  Py_XDECREF(value);
  return status == 0;
}

PyMODINIT_FUNC PyInit__native(void) {
  call_in_python = PyUnicode_InternFromString("_call_in_python");
  supports_in_python = PyUnicode_InternFromString("_supports_in_python");
  const bool failed = arguments_init() || torch_init() || cupy_init();
  PyObject *module = failed ? NULL : PyModule_Create(&definition);
  if (module && (!add_to_module(module, "Launcher", PyType_FromSpec(&launcher_spec)) ||
                 !add_to_module(module, "OPERATIONS", operation_names())))
    Py_CLEAR(module);
  return module;
}
