/* The extension module, and Launcher: the base class of Router, and so of Kernel. */
#include "launcher.h"

#include <structmember.h>

Driver driver;
static bool halted;
static PyObject *call_in_python, *supports_in_python; /* the names of those methods */

/* Vectorcall joined the stable ABI in 3.12. Its layout is the same in 3.11. */
typedef PyObject *(*Vectorcall)(PyObject *, PyObject *const *, size_t, PyObject *);
#define HAVE_VECTORCALL (1UL << 11)
#define ARGUMENT_COUNT(flagged) ((Py_ssize_t)((flagged) & (SIZE_MAX >> 1)))

typedef struct {
  PyObject_HEAD Vectorcall vectorcall;
  Interface interface;
  Routes routes;
  Repeats repeats;
  bool pdl;
  PyObject *configuration; /* owns the interface's tables, and `python_call_bits` */
  const char *python_call_bits;
} Launcher;

typedef enum {
  TAKEN,
  MISSED,
  DECLINED,
  LACKS_OUTPUTS, /* The call now has stand-ins for them. */
  FAILED,        /* with an exception */
} Outcome;

/* What a caller expects to get back, unless it is a count of tensors. _shortcut.py repeats one. */
enum { FROM_A_DIRECT_CALL = -2, FROM_ANY_OVERLOAD = -1 };

enum { REGISTERS_ON_STACK = 1024, PER_THREAD_STREAM = 2 };

static uint64_t current_context(void) {
  unsigned long long id;
  return driver.context_id(NULL, &id) ? 0 : id;
}

/* The id of the context that a call's route is learnt for: its stream's, if that is green. */
static uint64_t deciding_context(const Call *call, uint64_t current) {
  void *green, *context;
  unsigned long long id;
  if ((uintptr_t)call->stream <= PER_THREAD_STREAM || !driver.green_context_of ||
      driver.green_context_of(call->stream, &green) || !green)
    return current;
  return driver.context_of_green(&context, green) || driver.context_id(context, &id) ? 0 : id;
}

static Verdict check_and_guard(const Candidate *candidate, const Call *call, uint64_t *registers,
                               Queue *queue) {
  const Signature *signature = &candidate->signature;
  const Verdict verdict = check_arguments(signature, call->values, registers);
  if (verdict != ACCEPTED) return verdict;
  int64_t computed = signature->count.tensors + signature->count.pointers +
                     2 * signature->count.scalars + signature->count.dims + signature->count.facts;
  while (computed < candidate->head.variables) registers[computed++] = 0;
  if (candidate->guard.code->operation == OP_stop) return ACCEPTED;
  return run_program(candidate, &candidate->guard, registers, queue, false);
}

static Outcome submit(Launcher *self, const Candidate *candidate, Queue *queue, void *stream) {
  if (!candidate->head.loaded) return DECLINED;
  int status, done;
  /* A full queue blocks the launch. Other threads run meanwhile, and may replace the route. */
  PyObject *keep = Py_NewRef(candidate->capsule);
  Py_BEGIN_ALLOW_THREADS status = queue_launch(queue, stream, &done);
  Py_END_ALLOW_THREADS if (status) {
    PyObject *error = PyObject_CallMethod((PyObject *)self, "_launch_error", "iOi", status,
                                          candidate->label, done);
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
  }
  Py_DECREF(keep);
  return status ? FAILED : TAKEN;
}

/* With a `key`, the launches may be remembered under it. */
static Outcome try_candidates(Launcher *self, const Route *route, const Call *call, bool launch,
                              const RepeatKey *key) {
  for (Py_ssize_t i = 0; i < route->count; i++) {
    const Candidate *candidate = route->candidates[i];
    uint64_t on_stack[REGISTERS_ON_STACK], *registers = on_stack;
    if (candidate->head.registers > REGISTERS_ON_STACK &&
        !(registers = malloc((size_t)candidate->head.registers * sizeof *registers)))
      return DECLINED;
    Queue queue;
    queue_init(&queue, call->pdl && candidate->head.has_pdl);
    Verdict verdict = check_and_guard(candidate, call, registers, &queue);
    if (verdict == ACCEPTED &&
        (verdict = run_program(candidate, &candidate->host, registers, &queue, launch)))
      key = NULL; /* With other addresses, this plan might have taken the call. */
    Outcome outcome = verdict == UNDECIDED ? DECLINED : TAKEN;
    if (verdict == ACCEPTED && !overlap_is_allowed(&self->interface, call->values)) {
      outcome = MISSED;
    } else if (verdict == ACCEPTED && launch && queue.used) {
      if (key && candidate->head.loaded)
        remember_launches(&self->repeats, &self->interface, key, call->values, route, i, registers,
                          &queue);
      outcome = submit(self, candidate, &queue, call->stream);
    }
    queue_release(&queue);
    if (registers != on_stack) free(registers);
    if (verdict != REFUSED) return outcome;
  }
  /* Other outputs than these stand-ins, or than none, might be taken. */
  const bool settled = !call->new_count && (route->needs_no_outputs || !call->omits_outputs);
  return route->complete && settled ? MISSED : DECLINED;
}

__attribute__((noinline)) static Outcome follow_route(Launcher *self, Call *call, uint64_t current,
                                                      uint64_t deciding, const RepeatKey *key) {
  const Route *route = routes_find(&self->routes, call, deciding);
  if (!route) return DECLINED;
  if (route->output_count) {
    call->in_current_context = route->context_id == current;
    const bool may = call->may_allocate && !call->new_count;
    return may && stand_in_for_outputs(&self->interface, route, call) ? LACKS_OUTPUTS : DECLINED;
  }
  if (route->context_id == current || !key) return try_candidates(self, route, call, key, key);
  if (driver.push_context(route->context)) return DECLINED;
  const bool is_alive = current_context() == route->context_id;
  const Outcome outcome = is_alive ? try_candidates(self, route, call, true, NULL) : DECLINED;
  void *popped;
  driver.pop_context(&popped);
  return outcome;
}

static Outcome dispatch(Launcher *self, Call *call, bool launch) {
  const uint64_t current = current_context(), deciding = deciding_context(call, current);
  if (!launch) return follow_route(self, call, current, deciding, NULL);
  RepeatKey key;
  Queue queue;
  make_repeat_key(&self->interface, call, current, deciding, &key);
  queue_init(&queue, call->pdl);
  const Candidate *candidate =
      repeat_launches(&self->repeats, &self->interface, &key, call->values, &queue);
  return candidate ? submit(self, candidate, &queue, call->stream)
                   : follow_route(self, call, current, deciding, &key);
}

/* `result` gets what was allocated, even if the call is then not taken. */
__attribute__((noinline)) static Outcome allocate_and_launch(Launcher *self, Call *call,
                                                             PyObject **result) {
  if (call->new_count && !(*result = allocate_outputs((PyObject *)self, &self->interface, call))) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return FAILED;
    PyErr_Clear(); /* Python checks the call first, and so blames the right thing. */
    return DECLINED;
  }
  return dispatch(self, call, true);
}

/* Ordering costs several driver calls anyway, so streams.py does it for both evaluators. */
__attribute__((cold, noinline)) static Outcome launch_in_order(Launcher *self, Call *call,
                                                               PyObject **result) {
  Outcome outcome = dispatch(self, call, false);
  if ((outcome == LACKS_OUTPUTS ? dispatch(self, call, false) : outcome) != TAKEN) return DECLINED;
  PyObject *arrays = PyTuple_New(call->array_count);
  if (!arrays) return FAILED;
  for (int i = 0; i < call->array_count; i++)
    PyTuple_SetItem(arrays, i, Py_NewRef(call->arrays[i].object));
  PyObject *finish =
      PyObject_CallMethod((PyObject *)self, "_order_launch", "NOKL", arrays, call->given_stream,
                          (unsigned long long)(uintptr_t)call->stream, (long long)call->device);
  if (!finish) return FAILED;
  outcome = allocate_and_launch(self, call, result);
  PyObject *finished = outcome == TAKEN ? PyObject_CallNoArgs(finish) : Py_NewRef(Py_None);
  Py_DECREF(finish);
  Py_XDECREF(finished);
  return finished ? outcome : FAILED;
}

/* An operator either writes the outputs that it is given, or returns them all. */
static bool may_return_outputs(const Call *call, long expected) {
  return expected == FROM_A_DIRECT_CALL ||
         (!call->gives_outputs && (expected == FROM_ANY_OVERLOAD || expected == call->new_count));
}

static Outcome launch_call(Launcher *self, Call *call, long expected, PyObject **result) {
  if (expected != FROM_A_DIRECT_CALL && !call->fits_an_operator) return DECLINED;
  Outcome outcome = call->crosses_streams ? launch_in_order(self, call, result)
                                          : dispatch(self, call, expected <= 0);
  if (outcome == LACKS_OUTPUTS && may_return_outputs(call, expected))
    outcome = allocate_and_launch(self, call, result);
  else if (expected > 0)
    return DECLINED;
  for (int i = 0; outcome == TAKEN && i < call->array_count; i++) {
    const Array *array = &call->arrays[i];
    if (array->written && array->type->torch && !mark_written(array->type->torch, array->object))
      return FAILED;
  }
  return outcome;
}

static bool takes_calls(const Launcher *self) {
  return driver.usable && self->routes.count && !(*self->python_call_bits & ALL_CALLS_IN_PYTHON);
}

/* Gives the call's result; or null, which with no exception means that it is not taken.
 * A repeated call runs in this one function, and what it does not need is kept out of line. */
__attribute__((flatten)) static PyObject *take_call(Launcher *self, PyObject *const *args,
                                                    Py_ssize_t count, PyObject *names,
                                                    long expected) {
  if (!takes_calls(self)) return NULL;
  Call call;
  call.pdl = self->pdl;
  PyObject *result = NULL;
  const bool taken = read_call(&self->interface, args, count, names, true, &call) &&
                     launch_call(self, &call, expected, &result) == TAKEN;
  release_call(&call);
  if (taken) return result ? result : Py_NewRef(Py_None);
  Py_XDECREF(result);
  return NULL;
}

static Outcome judge_call(Launcher *self, PyObject *const *args, Py_ssize_t count,
                          PyObject *names) {
  if (!takes_calls(self)) return DECLINED;
  Call call;
  call.pdl = self->pdl;
  Outcome outcome = DECLINED;
  if (read_call(&self->interface, args, count, names, false, &call))
    outcome = dispatch(self, &call, false);
  if (outcome == LACKS_OUTPUTS) outcome = dispatch(self, &call, false);
  release_call(&call);
  return outcome;
}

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
