/* Folds tensors' leading axes. folding.py is its twin, and gives the reasons. */
#include "launcher.h"

/* Negative where it is no tensor, or has too few axes. */
static int leading_count(const Leading *leading, const Value *values) {
  const Value *tensor = &values[leading->leaf];
  return tensor->kind > NUMBER ? rank_of(tensor) - leading->trailing : -1;
}

static bool count_rows(const Value *tensor, int count, int64_t *rows) {
  *rows = 1;
  for (int axis = 0; axis < count; axis++)
    if (__builtin_mul_overflow(*rows, tensor->shape[axis], rows)) return false;
  return true;
}

static unsigned find_gaps(const Value *tensor, int count) {
  unsigned gaps = 0;
  for (int axis = 0, before = -1; axis < count; axis++) {
    if (tensor->shape[axis] == 1) continue;
    const __int128 span = (__int128)tensor->shape[axis] * tensor->strides[axis];
    if (before >= 0 && tensor->strides[before] != span) gaps |= 1u << axis;
    before = axis;
  }
  return gaps;
}

static void fold_tensor(const Value *tensor, int count, unsigned gaps, Value *folded) {
  int last = 0;
  folded->shape[0] = 1, folded->strides[0] = 0;
  for (int axis = 0; axis < rank_of(tensor); axis++) {
    if (axis >= count || gaps >> axis & 1) folded->shape[++last] = 1;
    if (axis < count && tensor->shape[axis] == 1) continue;
    folded->shape[last] *= tensor->shape[axis];
    folded->strides[last] = tensor->strides[axis];
  }
  folded->kind += last + 1 - rank_of(tensor);
}

__attribute__((noinline)) static bool fold_all(const Interface *interface, Call *call) {
  const Value *given = call->given;
  const Leading *const first = interface->leading, *const end = first + interface->leading_count;
  call->values = memcpy(call->folded, given, (size_t)interface->leaves * sizeof(Value));
  for (const Leading *own = first; own < end; own++) {
    const Value *tensor = &given[own->leaf];
    const int count = leading_count(own, given);
    int64_t rows, other_rows;
    if (count < 0 || count == 1) continue;
    if (!count_rows(tensor, count, &rows)) return false;
    unsigned gaps = 0;
    for (const Leading *peer = first; peer < end; peer++) {
      const Value *other = &given[peer->leaf];
      const int other_count = leading_count(peer, given);
      if (peer->group != own->group || other_count < 0 || other_count == 1) continue;
      bool same = other_count == count;
      for (int axis = 0; same && axis < count; axis++)
        same = other->shape[axis] == tensor->shape[axis];
      if (same)
        gaps |= find_gaps(other, count);
      else if (!count_rows(other, other_count, &other_rows) || other_rows == rows)
        return false;
    }
    fold_tensor(tensor, count, rows ? gaps : 0, &call->folded[own->leaf]);
  }
  return true;
}

bool fold_leading_axes(const Interface *interface, Call *call) {
  call->values = call->given;
  for (Py_ssize_t i = 0; i < interface->leading_count; i++) {
    const int count = leading_count(&interface->leading[i], call->given);
    if (count >= 0 && count != 1) return fold_all(interface, call);
  }
  return true;
}
