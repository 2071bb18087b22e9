/* The native launcher: one C call reads a call's arguments, picks its variant, checks it,
 * evaluates its plan and launches.
 *
 * It never words an error. Whatever it will not take it hands to router.py, so
 * declining is always safe. It trusts plans, which plan.py has validated. */
#ifndef CUBINET_LAUNCHER_H
#define CUBINET_LAUNCHER_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* These repeat signature.py, index.py, tensor.py, settings.py and plan.py. */
enum { MAX_RANK = 8, MAX_LEAVES = 128, MAX_DIMS = 512, MAX_PARAMS = 1024, MAX_ATTRIBUTES = 8 };
enum { ABSENT = 1, NUMBER = 2, KINDS_PER_DTYPE = 16 };
enum { FEATURE_KIND = -2, FEATURE_VALUE = -1 };
enum { ALL_CALLS_IN_PYTHON = 1, MISSES_IN_PYTHON = 2 };
enum { ATTRIBUTE_COOPERATIVE = 2, ATTRIBUTE_CLUSTER = 4, ATTRIBUTE_PDL = 6 };
enum { TYPE_F16 = 65, TYPE_BF16, TYPE_F32, TYPE_F64 }; /* below these, an integer's width */
enum { NO_DEVICE = -1 };

/* ---- The driver's ABI, which the CUDA headers are not needed for ---- */

typedef struct {
  uint32_t id, padding;
  uint32_t value[16];
} LaunchAttribute;

typedef struct {
  uint32_t grid[3], block[3], shared_bytes;
  void *stream;
  LaunchAttribute *attributes;
  uint32_t attribute_count;
} LaunchConfig;

typedef struct {
  int (*launch)(const LaunchConfig *, void *function, void **params, void **extra);
  int (*context_id)(void *context, unsigned long long *id);
  int (*push_context)(void *context);
  int (*pop_context)(void **context);
  int (*encode_tiled)(void *map, uint32_t data_type, uint32_t rank, void *address,
                      const uint64_t *dims, const uint64_t *strides, const uint32_t *box,
                      const uint32_t *element_strides, uint32_t interleave, uint32_t swizzle,
                      uint32_t l2_promotion, uint32_t oob_fill);
  int (*green_context_of)(void *stream, void **green); /* These two are null before CUDA 12.4. */
  int (*context_of_green)(void **context, void *green);
  /* These three may be null too. */
  int (*encode_im2col)(void *map, uint32_t data_type, uint32_t rank, void *address,
                       const uint64_t *dims, const uint64_t *strides, const int32_t *lower_corner,
                       const int32_t *upper_corner, uint32_t channels, uint32_t pixels,
                       const uint32_t *element_strides, uint32_t interleave, uint32_t swizzle,
                       uint32_t l2_promotion, uint32_t oob_fill);
  int (*allocate)(uint64_t *address, size_t bytes, void *stream);
  int (*release)(uint64_t address, void *stream);
  bool usable; /* false before the driver starts, after a fork and after a sticky error */
} Driver;

extern Driver driver;

/* ---- arguments.c ---- */

typedef enum { SIGNED, UNSIGNED, REAL } NumberForm; /* UNSIGNED only from 2^63 up */

typedef struct {
  int64_t kind;
  union {
    int64_t read_only;
    int64_t form;
  };
  int64_t device;
  union {
    uint64_t address;
    uint64_t integer;
    double real;
  };
  int64_t shape[MAX_RANK], strides[MAX_RANK];
} Value;

static inline int rank_of(const Value *tensor) {
  return (int)((uint64_t)tensor->kind % KINDS_PER_DTYPE);
}

/* The size of a tensor's element, by the numbers of dtypes.py. */
static inline int element_bits(const Value *tensor) {
  static const uint8_t sizes[] = {0,  8,  8,  16, 32, 64, 8, 16, 32, 64, 16,
                                  16, 32, 64, 8,  8,  8,  4, 4,  6,  6};
  return sizes[(uint64_t)tensor->kind / KINDS_PER_DTYPE];
}

static inline uint64_t bytes_of(const Value *tensor, uint64_t elements) {
  return (uint64_t)(((unsigned __int128)elements * (unsigned)element_bits(tensor) + 7) / 8);
}

static inline bool has_no_elements(const Value *tensor) {
  bool empty = false;
  for (int axis = 0; axis < rank_of(tensor); axis++) empty |= tensor->shape[axis] == 0;
  return empty;
}

typedef struct {
  PyObject *name;
  bool takes_tensor, takes_number, optional, written, is_output;
  int items; /* -1 unless it is a list */
} Argument;

typedef struct {
  uint8_t written, other, may_be_same_view; /* two leaves that must be kept apart */
} Pair;

typedef struct {
  uint8_t leaf, trailing, group; /* a tensor whose leading axes are folded */
} Leading;

typedef struct {
  int count, leaves;
  Argument *arguments;
  Py_ssize_t pair_count, leading_count;
  const Pair *pairs;
  const Leading *leading;
} Interface;

typedef struct ArrayType ArrayType;

typedef struct {
  PyObject *object; /* owned, since another thread may empty the list that it came in */
  const ArrayType *type;
  bool written;
} Array;

typedef struct {
  int64_t device;
  void *stream;
  PyObject *given_stream;
  bool pdl, order_streams, check_gradients, may_allocate;
  bool crosses_streams; /* whether an array's data may come from another stream */
  bool has_framework;   /* whether there are arrays, and all come from one */
  bool on_current_stream, in_current_context;
  bool gives_outputs, omits_outputs;
  bool fits_an_operator; /* It has no tensors but plain torch ones, and no reserved name. */
  int array_count, new_count;
  const Value *values; /* `given`, or `folded` where that differs */
  Array arrays[MAX_LEAVES];
  Value given[MAX_LEAVES], folded[MAX_LEAVES];
  uint8_t new_leaves[MAX_LEAVES]; /* the outputs to allocate */
} Call;

int arguments_init(void);
void arguments_connect(PyObject *tensor_type, PyObject *stream_handle);
PyObject *register_number_type(PyObject *module, PyObject *args);
/* These return false, with no exception set, for a call that Python must look at.
 * Whatever read_call returns, release_call must follow. */
bool read_call(const Interface *, PyObject *const *args, Py_ssize_t count, PyObject *names,
               bool needs_stream, Call *);
void release_call(Call *);
bool read_plain_values(const Interface *, PyObject *values, Call *);

static inline bool decline(void) {
  PyErr_Clear();
  return false;
}

/* ---- arrays.c ---- */

typedef struct ExchangeTable ExchangeTable;
typedef struct TorchLayout TorchLayout;

struct ArrayType {
  PyTypeObject *type;
  const ExchangeTable *table; /* the same for all of a framework's types; null for CuPy's */
  TorchLayout *torch;
  bool is_plain_torch; /* whether it leaves torch's operators as they are */
  PyObject *get_current_stream, *dtype_numbers; /* CuPy's */
};

PyObject *register_array_type(PyObject *module, PyObject *args);
ArrayType *add_array_type(PyTypeObject *, const ExchangeTable *);
ArrayType *find_array_type(PyTypeObject *);
bool current_stream(const ArrayType *, int64_t device, void **stream);
bool read_array(ArrayType *, PyObject *array, bool check_gradients, Value *);
bool read_by_dlpack(const ArrayType *, PyObject *array, Value *);
void fill_tensor(Value *, int dtype, int rank, int device, const int64_t *shape,
                 const int64_t *strides);

/* ---- torch.c ---- */

/* torch's stable C functions. Each takes the address of a C++ tensor, and returns 0 if it can. */
typedef struct {
  int32_t (*address)(const void *, uint64_t *);
  int32_t (*device)(const void *, int32_t *);
} Getters;

enum { MAX_TRUSTED_KEYS = 8, MAX_TORCH_DTYPES = 64 };

/* It is trusted only for dispatch keys and dtypes on which it has matched DLPack. */
struct TorchLayout {
  PyObject *empty, *dtypes, *vet, *mark_written; /* From here to `get` is torch_layout.py's. */
  Py_ssize_t tensor_offset, keys_offset;
  unsigned long long negation_key;
  Py_ssize_t autograd_offset, counter_offset, version_offset;
  Py_ssize_t dtype_offset, rank_offset, shape_offset, strides_offset, start_offset;
  Py_ssize_t storage_offset, storage_bytes_offset;
  bool (*grad_mode_is_enabled)(void);
  PyObject *forward_ad;
  Getters get;
  int trusted_count;
  uint64_t trusted_keys[MAX_TRUSTED_KEYS];
  uint8_t dtype_numbers[MAX_TORCH_DTYPES];
};

int torch_init(void);
PyObject *register_torch_type(PyObject *module, PyObject *args);
bool read_torch(ArrayType *, PyObject *array, bool check_gradients, Value *);
bool mark_written(const TorchLayout *, PyObject *array); /* False sets an exception. */

/* ---- cupy.c ---- */

int cupy_init(void);
PyObject *register_cupy_type(PyObject *module, PyObject *args);
bool read_cupy(const ArrayType *, PyObject *array, Value *);
bool cupy_stream(const ArrayType *, int64_t device, void **stream);

/* ---- folding.c ---- */

bool fold_leading_axes(const Interface *, Call *);

/* ---- candidate.c: a variant in one context, as lowering.py packs it ----
 *
 * Each is one small block. A server's calls go round many variants, so it is rarely in the cache.
 */

typedef struct {
  int64_t dim, fixed; /* dim is negative where the value is fixed */
} Term;

typedef struct {
  uint32_t align;
  uint16_t leaf, kind, first_term; /* its extents, then its strides unless it is compact */
  uint8_t rank, written, large, compact, padding[2];
} TensorRule;

typedef struct {
  int64_t leaf, dtype, align, nullable;
} PointerRule;

typedef union {
  int64_t as_signed;
  uint64_t as_unsigned;
  double as_real;
} Bound;

typedef struct {
  int64_t leaf, type, has_default;
  uint64_t default_bits;
  union {
    int64_t is_unsigned; /* integers */
    int64_t is_bounded;  /* floats */
  };
  Bound min, max;
  int64_t multiple;
} ScalarRule;

typedef struct {
  int64_t min, max, multiple, wide;
} DimRule;

typedef struct {
  struct {
    uint16_t absent, tensors, terms, pointers, scalars, dims, facts, padding;
  } count;
  const uint16_t *absent;
  const TensorRule *tensors;
  const Term *terms;
  const PointerRule *pointers;
  const ScalarRule *scalars;
  const DimRule *dims;
  const uint64_t *facts;
} Signature;

typedef struct {
  uint64_t mask;
  uint16_t operation, type, operands[4], padding[2];
} Instruction;

typedef struct {
  int64_t result, rank, data_type, address;
  int64_t dims[5], strides[5], box[5], element_strides[5]; /* im2col's box: channels, pixels */
  int64_t interleave, swizzle, l2_promotion, oob_fill;
  uint16_t lower_corner[3], upper_corner[3], is_im2col, padding;
} MapSite;

typedef struct {
  uint8_t id, count;
  uint16_t sources[3];
} AttributeSource;

typedef struct {
  uint16_t offset, size, source, holds_address;
} Field;

/* Offsets count bytes from the start of the Site. */
typedef struct {
  uint64_t function;
  uint32_t shared_limit, attributes_at, offsets_at, fields_at, blank_params_at;
  uint16_t grid[3], block[3], shared_bytes;
  uint16_t attributes, params, fields, padded_bytes, param_bytes;
  uint16_t cluster_limit; /* 0 until the driver has been asked */
  uint16_t workspace;     /* its parameter, counted from 1; or 0 */
} Site;

typedef struct {
  struct {
    uint16_t registers, constants, code, sites, maps, padding;
    uint32_t site_data_bytes;
  } count;
  const uint64_t *constants;
  const Instruction *code;
  const MapSite *maps;
  const Site *sites;
} Program;

typedef struct {
  struct {
    uint8_t loaded, mends_tensor_maps, has_pdl, repeatable;
    uint16_t variables, registers;
  } head;
  Signature signature;
  Program guard, host, readdressing;
  PyObject *capsule; /* borrowed: it owns this struct */
  PyObject *label;
  size_t bytes;
  uint64_t words[];
} Candidate;

PyObject *make_candidate(PyObject *module, PyObject *args);
Candidate *candidate_of(PyObject *capsule);

/* ---- checks.c ---- */

typedef enum {
  ACCEPTED,
  NOTHING_TO_DO,
  REFUSED,   /* the next candidate may take the call */
  UNDECIDED, /* only Python can tell */
} Verdict;

Verdict check_arguments(const Signature *, const Value *, uint64_t *variables);

/* ---- overlap.c ---- */

bool overlap_is_allowed(const Interface *, const Value *);

/* ---- floats.c ---- */

uint64_t float_to_bits(int type, double value);
double bits_to_float(int type, uint64_t bits);
uint64_t integer_to_float(int type, uint64_t magnitude, bool negative);
uint64_t float_to_integer(double value, int bits, bool is_signed);

/* ---- launches.c: a call's launches wait in a queue until the whole plan has succeeded ---- */

typedef struct {
  char *start;
  size_t used, capacity;
  int64_t requested, param_bytes;
  bool pdl;
  _Alignas(16) char on_stack[4096];
} Queue;

void queue_init(Queue *, bool pdl);
void queue_release(Queue *);
Verdict queue_add(Queue *, const Site *, const uint64_t *registers);
/* Returns the CUresult, and in `done` how many launches were made. It needs no GIL. */
int queue_launch(Queue *, void *stream, int *done);
void fill_fields(char *params, const Field *, size_t count, const uint64_t *registers);
/* Counts the fields that depend on addresses, and lists them unless `found` is null. */
uint32_t find_address_fields(const Queue *, Field *found);
Verdict encode_tensor_map(const MapSite *, uint64_t *registers, bool mend_small);

/* ---- plan.c ---- */

enum { OP_stop };

PyObject *operation_names(void);
Verdict run_program(const Candidate *, const Program *, uint64_t *registers, Queue *,
                    bool use_driver);
/* The same, but on registers that are already set up. */
Verdict run_steps(const Candidate *, const Program *, uint64_t *registers, Queue *, bool use_driver);

/* ---- routes.c: which candidates to try for a call, learnt from Python one cell at a time ---- */

typedef struct {
  int leaf, part;
  Py_ssize_t count;
  int64_t *borders; /* ascending, from INT64_MIN */
} Feature;

typedef struct {
  int64_t leaf; /* negative where the extent is fixed */
  union {
    int64_t from_end, fixed;
  };
} Source;

typedef struct {
  int64_t leaf, dtype, extent_count, nesting_count;
  Source leading, extents[MAX_RANK];
  struct {
    int64_t index, multiple;
  } nesting[MAX_RANK];
} Output;

/* It has candidates, or else the outputs that its calls lack. */
typedef struct {
  void *context;
  uint64_t context_id;
  bool complete;         /* whether a call that none of the candidates takes is a miss */
  bool needs_no_outputs; /* whether that holds too for one that omits an output */
  Py_ssize_t count, output_count;
  Candidate **candidates;
  const Output *outputs;
  int64_t key[];
} Route;

typedef struct {
  uint32_t hash, first_bytes;
  Route *route;
  const Candidate *first; /* so that it can be fetched while the route still is */
} Slot;

enum { MAX_FEATURES = MAX_LEAVES * (MAX_RANK + 2) };

typedef struct {
  int feature_count;
  Feature *features;
  size_t capacity, count;
  Slot *slots;
} Routes;

const Route *routes_find(const Routes *, const Call *, uint64_t deciding_context);
int routes_add_cell(Routes *, const Interface *, PyObject *cell);
/* It copies `head` and its outputs. `candidates` is a list, or null. */
int routes_add(Routes *, const Call *, uint64_t deciding_context, const Route *head,
               PyObject *candidates);
void routes_release(Routes *);

/* ---- repeats.c ---- */

typedef struct Repeat Repeat;

typedef struct {
  Repeat *repeat;
  uint32_t last_miss;
} RepeatSlot;

typedef struct {
  RepeatSlot *slots;
} Repeats;

/* All of a call but its addresses. */
typedef struct {
  uint32_t hash;
  size_t count;
  int64_t words[3 + MAX_LEAVES * (1 + 2 * MAX_RANK)];
} RepeatKey;

void make_repeat_key(const Interface *, const Call *, uint64_t context, uint64_t deciding_context,
                     RepeatKey *);
/* Fills a fresh queue and gives its candidate, or gives null. */
const Candidate *repeat_launches(Repeats *, const Interface *, const RepeatKey *, const Value *,
                                 Queue *);
/* The earlier candidates must have been refused before their plans ran. */
void remember_launches(Repeats *, const Interface *, const RepeatKey *, const Value *, const Route *,
                       Py_ssize_t chosen, const uint64_t *registers, const Queue *);
void repeats_release(Repeats *);

/* ---- outputs.c ---- */

bool stand_in_for_outputs(const Interface *, const Route *, Call *);
/* Returns what the call will, or null, which may come with an exception. */
PyObject *allocate_outputs(PyObject *launcher, const Interface *, Call *);

/* ---- calls.c ---- */

/* Vectorcall joined the stable ABI in 3.12. Its layout is the same in 3.11. */
typedef PyObject *(*Vectorcall)(PyObject *, PyObject *const *, size_t, PyObject *);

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

uint64_t current_context(void);
uint64_t deciding_context(const Call *, uint64_t current);
Outcome dispatch(Launcher *, Call *, bool launch);
PyObject *take_call(Launcher *, PyObject *const *args, Py_ssize_t count, PyObject *names,
                    long expected);
Outcome judge_call(Launcher *, PyObject *const *args, Py_ssize_t count, PyObject *names);

#endif
