/* Holds a call's arguments to a signature. checks.py is its twin, and gives the reasons. */
#include "launcher.h"

#include <math.h>

#define MAX_NARROW_SPAN ((uint64_t)INT32_MAX)
#define MAX_SPAN ((uint64_t)1 << 62)

enum { FEW_DIMS = 32 };

typedef struct {
  int64_t *values;
  int64_t count; /* of those that are bound */
  bool bound[MAX_DIMS];
} Dims;

static bool bind(Dims *dims, Term term, int64_t actual) {
  if (term.dim < 0) return actual == term.fixed;
  if (dims->bound[term.dim]) return actual == dims->values[term.dim];
  dims->bound[term.dim] = true;
  dims->count++;
  dims->values[term.dim] = actual;
  return true;
}

static uint64_t magnitude(int64_t value) { return value < 0 ? -(uint64_t)value : (uint64_t)value; }

static bool divides(uint64_t divisor, uint64_t value) {
  /* A division costs more than all the other checks of a tensor. */
  return divisor & (divisor - 1) ? value % divisor == 0 : (value & (divisor - 1)) == 0;
}

static bool in_range(const DimRule *rule, int64_t value) {
  return value >= rule->min && value <= rule->max &&
         divides((uint64_t)rule->multiple, magnitude(value));
}

static bool may_overlap(const Value *tensor, int64_t rank) {
  for (int axis = 0; axis < rank; axis++) {
    if (tensor->shape[axis] == 1) continue;
    uint64_t stride = magnitude(tensor->strides[axis]), reach = 1;
    for (int inner = 0; inner < rank; inner++) {
      uint64_t step = magnitude(tensor->strides[inner]);
      if (inner != axis && step <= stride) reach += step * (uint64_t)(tensor->shape[inner] - 1);
    }
    if (stride < reach) return true;
  }
  return false;
}

static const Term *strides_of(const Signature *signature, const TensorRule *rule) {
  return signature->terms + rule->first_term + rule->rank;
}

static bool check_memory(const Signature *signature, const TensorRule *rule, const Value *tensor,
                         Dims *dims) {
  if (!tensor->address || tensor->address & (uint64_t)(rule->align - 1)) return false;
  if (rule->written && tensor->read_only) return false;
  uint64_t span = 1, narrow_span = 1;
  for (int axis = (int)rule->rank - 1; axis >= 0; axis--) {
    int64_t extent = tensor->shape[axis], stride = tensor->strides[axis];
    if (extent == 1) continue;
    Term term = rule->compact ? (Term){-1, (int64_t)span} : strides_of(signature, rule)[axis];
    uint64_t reach;
    if (!bind(dims, term, stride) ||
        __builtin_mul_overflow(magnitude(stride), (uint64_t)(extent - 1), &reach) ||
        reach > MAX_SPAN || (span += reach) > MAX_SPAN)
      return false;
    if (!(rule->large && term.dim >= 0 && signature->dims[term.dim].wide)) narrow_span += reach;
  }
  uint64_t span_in_half_bytes; /* MAX_SPAN is the tighter limit for elements below a byte. */
  return !__builtin_mul_overflow(span, (uint64_t)element_bits(tensor) / 4, &span_in_half_bytes) &&
         narrow_span <= MAX_NARROW_SPAN &&
         !(rule->written && !rule->compact && may_overlap(tensor, rule->rank));
}

static bool valid_stride_from(int64_t least, const DimRule *rule, int64_t *stride) {
  if (least < rule->min) least = rule->min;
  if (least < 1) least = 1;
  int64_t excess =
      rule->multiple & (rule->multiple - 1) ? least % rule->multiple : least & (rule->multiple - 1);
  return !__builtin_add_overflow(least, excess ? rule->multiple - excess : 0, stride) &&
         *stride <= rule->max;
}

static bool bind_ignored_strides(const Signature *signature, const TensorRule *rule,
                                 const Value *tensor, Dims *dims) {
  const DimRule *dim_rules = signature->dims;
  for (int axis = 0; axis < rule->rank; axis++) {
    Term term = strides_of(signature, rule)[axis];
    if (term.dim < 0 || dims->bound[term.dim]) continue;
    int64_t inner = 1, stride;
    bool overflow = false;
    for (int i = axis + 1; i < rule->rank; i++)
      overflow |= __builtin_mul_overflow(inner, tensor->shape[i], &inner);
    if ((overflow || !valid_stride_from(inner, &dim_rules[term.dim], &stride)) &&
        !valid_stride_from(1, &dim_rules[term.dim], &stride))
      return false;
    bind(dims, term, stride);
  }
  return true;
}

static bool check_pointer(const PointerRule *rule, const Value *value, bool empty) {
  if (value->kind == NUMBER) {
    if (value->form == REAL || (value->form == SIGNED && (int64_t)value->integer < 0)) return false;
  } else if (value->kind / KINDS_PER_DTYPE != rule->dtype) {
    return false;
  }
  return empty || (value->address ? !(value->address & (uint64_t)(rule->align - 1)) : rule->nullable);
}

static bool check_float(const ScalarRule *rule, const Value *value, uint64_t *bits) {
  double real = value->form == REAL     ? value->real
                : value->form == SIGNED ? (double)(int64_t)value->integer
                                        : (double)value->integer;
  *bits = float_to_bits((int)rule->type, real);
  if (!isinf(real) && isinf(bits_to_float((int)rule->type, *bits))) return false;
  return !rule->is_bounded || (real >= rule->min.as_real && real <= rule->max.as_real);
}

static bool check_integer(const ScalarRule *rule, const Value *value, uint64_t *bits) {
  if (value->form == REAL) return false;
  uint64_t word = value->integer;
  bool negative = value->form == SIGNED && (int64_t)word < 0;
  bool inside = rule->is_unsigned
                    ? !negative && word >= rule->min.as_unsigned && word <= rule->max.as_unsigned
                    : value->form == SIGNED && (int64_t)word >= rule->min.as_signed &&
                          (int64_t)word <= rule->max.as_signed;
  *bits = word & (UINT64_MAX >> (64 - rule->type));
  return inside && divides((uint64_t)rule->multiple, negative ? -word : word);
}

static bool check_scalar(const ScalarRule *rule, const Value *value, uint64_t words[2]) {
  words[1] = value->kind != ABSENT;
  if (value->kind != NUMBER) {
    words[0] = rule->default_bits;
    return value->kind == ABSENT && rule->has_default;
  }
  return rule->type >= TYPE_F16 ? check_float(rule, value, words)
                                : check_integer(rule, value, words);
}

Verdict check_arguments(const Signature *signature, const Value *values, uint64_t *variables) {
  const int64_t tensor_count = signature->count.tensors, dim_count = signature->count.dims;
  uint64_t *pointers = variables + tensor_count, *scalars = pointers + signature->count.pointers;
  Dims dims;
  dims.values = (int64_t *)scalars + 2 * signature->count.scalars;
  dims.count = 0;
  memset(dims.bound, 0, FEW_DIMS); /* A fixed size needs no call. */
  if (dim_count > FEW_DIMS) memset(dims.bound, 0, sizeof dims.bound);

  for (int64_t i = 0; i < signature->count.absent; i++)
    if (values[signature->absent[i]].kind != ABSENT) return REFUSED;

  bool writes = false, writes_something = false;
  for (int64_t i = 0; i < tensor_count; i++) {
    const TensorRule *rule = &signature->tensors[i];
    const Value *tensor = &values[rule->leaf];
    if (tensor->kind != rule->kind) return REFUSED;
    for (int axis = 0; axis < rule->rank; axis++)
      if (!bind(&dims, signature->terms[rule->first_term + axis], tensor->shape[axis]))
        return REFUSED;
    writes |= rule->written;
    writes_something |= rule->written && !has_no_elements(tensor);
  }
  const bool empty = writes && !writes_something;

  for (int64_t i = 0; i < signature->count.scalars; i++) {
    const ScalarRule *rule = &signature->scalars[i];
    if (!check_scalar(rule, &values[rule->leaf], &scalars[2 * i])) return REFUSED;
  }
  for (int64_t i = 0; i < signature->count.pointers; i++) {
    const PointerRule *rule = &signature->pointers[i];
    if (!check_pointer(rule, &values[rule->leaf], empty)) return REFUSED;
    pointers[i] = values[rule->leaf].address;
  }
  if (empty) {
    for (int64_t i = 0; i < dim_count; i++)
      if (dims.bound[i] && dims.values[i] && !in_range(&signature->dims[i], dims.values[i]))
        return REFUSED;
    return NOTHING_TO_DO;
  }

  for (int64_t i = 0; i < tensor_count; i++) {
    const TensorRule *rule = &signature->tensors[i];
    const Value *tensor = &values[rule->leaf];
    if (!has_no_elements(tensor) && !check_memory(signature, rule, tensor, &dims))
      return REFUSED;
    variables[i] = tensor->address & -(uint64_t)rule->align;
  }
  if (dims.count < dim_count) {
    for (int64_t i = 0; i < tensor_count; i++) {
      const TensorRule *rule = &signature->tensors[i];
      if (!rule->compact && !bind_ignored_strides(signature, rule, &values[rule->leaf], &dims))
        return REFUSED;
    }
  }
  for (int64_t i = 0; i < dim_count; i++)
    if (!in_range(&signature->dims[i], dims.values[i])) return REFUSED;
  for (int64_t i = 0; i < signature->count.facts; i++)
    dims.values[dim_count + i] = (int64_t)signature->facts[i];
  return ACCEPTED;
}
