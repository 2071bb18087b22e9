/* Unpacks the words that lowering.py packs. The structs point into one copy of them. */
#include "launcher.h"

static const char capsule_name[] = "cubinet.candidate";

static const void *take(const char **cursor, int64_t count, size_t size) {
  const char *start = *cursor;
  *cursor += ((size_t)count * size + 7) & ~(size_t)7;
  return start;
}

#define TAKE_ARRAY(cursor, array, count) ((array) = take(cursor, count, sizeof *(array)))
#define TAKE_STRUCT(cursor, member) \
  memcpy(&(member), take(cursor, 1, sizeof(member)), sizeof(member))

static void unpack_signature(const char **cursor, Signature *signature) {
  TAKE_STRUCT(cursor, signature->count);
  TAKE_ARRAY(cursor, signature->absent, signature->count.absent);
  TAKE_ARRAY(cursor, signature->tensors, signature->count.tensors);
  TAKE_ARRAY(cursor, signature->terms, signature->count.terms);
  TAKE_ARRAY(cursor, signature->pointers, signature->count.pointers);
  TAKE_ARRAY(cursor, signature->scalars, signature->count.scalars);
  TAKE_ARRAY(cursor, signature->dims, signature->count.dims);
  TAKE_ARRAY(cursor, signature->facts, signature->count.facts);
}

static void unpack_program(const char **cursor, Program *program) {
  TAKE_STRUCT(cursor, program->count);
  TAKE_ARRAY(cursor, program->constants, program->count.constants);
  TAKE_ARRAY(cursor, program->code, program->count.code);
  TAKE_ARRAY(cursor, program->maps, program->count.maps);
  TAKE_ARRAY(cursor, program->sites, program->count.sites);
  take(cursor, program->count.site_data_bytes, 1);
}

static void free_candidate(Candidate *candidate) {
  Py_DECREF(candidate->label);
  free(candidate);
}

static void destroy_capsule(PyObject *capsule) { free_candidate(candidate_of(capsule)); }

Candidate *candidate_of(PyObject *capsule) { return PyCapsule_GetPointer(capsule, capsule_name); }

PyObject *make_candidate(PyObject *module, PyObject *args) {
  (void)module;
  const char *words;
  Py_ssize_t size;
  PyObject *label;
  if (!PyArg_ParseTuple(args, "y#U", &words, &size, &label)) return NULL;
  Candidate *candidate = malloc(sizeof *candidate + (size_t)size);
  if (!candidate) return PyErr_NoMemory();
  candidate->bytes = sizeof *candidate + (size_t)size;
  candidate->label = Py_NewRef(label);
  const char *cursor = memcpy(candidate->words, words, (size_t)size);
  TAKE_STRUCT(&cursor, candidate->head);
  unpack_signature(&cursor, &candidate->signature);
  unpack_program(&cursor, &candidate->guard);
  unpack_program(&cursor, &candidate->host);
  unpack_program(&cursor, &candidate->readdressing);
  if (cursor != (const char *)candidate->words + size)
    PyErr_SetString(PyExc_SystemError, "the native launcher is from another build of cubinet");
  else if ((candidate->capsule = PyCapsule_New(candidate, capsule_name, destroy_capsule)))
    return candidate->capsule;
  free_candidate(candidate);
  return NULL;
}
