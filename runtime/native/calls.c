/* Takes one call from its arguments to its launches. */
#include "launcher.h"

enum { REGISTERS_ON_STACK = 1024, PER_THREAD_STREAM = 2 };

uint64_t current_context(void) {
  unsigned long long id;
  return driver.context_id(NULL, &id) ? 0 : id;
}

/* The id of the context that a call's route is learnt for: its stream's, if that is green. */
uint64_t deciding_context(const Call *call, uint64_t current) {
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

Outcome dispatch(Launcher *self, Call *call, bool launch) {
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
__attribute__((flatten)) PyObject *take_call(Launcher *self, PyObject *const *args,
                                             Py_ssize_t count, PyObject *names, long expected) {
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

Outcome judge_call(Launcher *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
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
