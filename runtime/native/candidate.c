/* Unpacks the words that _lowering.py packs. The structs point into one copy of them. */
#include "launcher.h"

static const char capsule_name[] = "cubinet.candidate";

static const void *take(const char **cursor, int64_t count, size_t size) {
  const char *start = *cursor;
  *cursor += (size_t)count * size;
  return start;
}

#define TAKE_ARRAY(cursor, array, count) ((array) = take(cursor, count, sizeof *(array)))
#define TAKE_STRUCT(cursor, member) \
  memcpy(&(member), take(cursor, 1, sizeof(member)), sizeof(member))

static void unpack_signature(const char **cursor, Signature *signature) {
  TAKE_STRUCT(cursor, signature->count);
  TAKE_ARRAY(cursor, signature->absent, signature->count.absent);
  TAKE_ARRAY(cursor, signature->tensors, signature->count.tensors);
  TAKE_ARRAY(cursor, signature->pointers, signature->count.pointers);
  TAKE_ARRAY(cursor, signature->scalars, signature->count.scalars);
  TAKE_ARRAY(cursor, signature->dims, signature->count.dims);
  TAKE_ARRAY(cursor, signature->facts, signature->count.facts);
}

static bool unpack_program(const char **cursor, Program *program) {
  TAKE_STRUCT(cursor, program->count);
  TAKE_ARRAY(cursor, program->constants, program->count.constants);
  TAKE_ARRAY(cursor, program->code, program->count.code);
  TAKE_ARRAY(cursor, program->maps, program->count.maps);
  program->sites = calloc((size_t)program->count.sites + 1, sizeof(Site));
  if (!program->sites) return false;
  for (int64_t i = 0; i < program->count.sites; i++) {
    Site *site = &program->sites[i];
    TAKE_STRUCT(cursor, site->head);
    TAKE_ARRAY(cursor, site->attributes, site->head.attributes);
    TAKE_ARRAY(cursor, site->offsets, site->head.params);
    TAKE_ARRAY(cursor, site->fields, site->head.fields);
    TAKE_ARRAY(cursor, site->blank_params, site->head.padded_bytes);
  }
  return true;
}

static void free_candidate(Candidate *candidate) {
  Py_XDECREF(candidate->label);
  free(candidate->guard.sites);
  free(candidate->host.sites);
  free(candidate->words);
  free(candidate);
}

static void destroy_capsule(PyObject *capsule) { free_candidate(candidate_of(capsule)); }

Candidate *candidate_of(PyObject *capsule) { return PyCapsule_GetPointer(capsule, capsule_name); }

static bool unpack(Candidate *candidate, const char *words, size_t size) {
  if (!(candidate->words = malloc(size))) return PyErr_NoMemory();
  const char *cursor = memcpy(candidate->words, words, size);
  TAKE_STRUCT(&cursor, candidate->head);
  unpack_signature(&cursor, &candidate->signature);
  if (!unpack_program(&cursor, &candidate->guard) || !unpack_program(&cursor, &candidate->host))
    return PyErr_NoMemory();
  if (cursor != candidate->words + size) {
    PyErr_SetString(PyExc_SystemError, "the native launcher is from another build of cubinet");
    return false;
  }
  int64_t guard = candidate->guard.count.registers, host = candidate->host.count.registers;
  candidate->registers = guard > host ? guard : host;
  return true;
}

PyObject *make_candidate(PyObject *module, PyObject *args) {
  (void)module;
  const char *words;
  Py_ssize_t size;
  PyObject *label;
  if (!PyArg_ParseTuple(args, "y#U", &words, &size, &label)) return NULL;
  Candidate *candidate = calloc(1, sizeof *candidate);
  if (!candidate) return PyErr_NoMemory();
  candidate->label = Py_NewRef(label);
  if (unpack(candidate, words, (size_t)size) &&
      (candidate->capsule = PyCapsule_New(candidate, capsule_name, destroy_capsule)))
    return candidate->capsule;
  free_candidate(candidate);
  return NULL;
}
