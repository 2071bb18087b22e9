/* Finds written tensors that share memory with others. overlap.py is its twin, and explains it.
 * Every tensor has passed a signature's checks, so its span in bytes fits 63 bits. */
#include "launcher.h"

typedef __int128 Offset; /* in bits */

enum { MAX_AXES = 2 * (MAX_RANK + 1), SEARCH_STEP_LIMIT = 1 << 14 };

typedef struct {
  Offset stride, last;
} Axis;

typedef struct {
  int count, steps;
  Axis axes[MAX_AXES];
  Offset rests[MAX_AXES];
} Search;

static bool is_same_view(const Value *a, const Value *b) {
  if (a->address != b->address || rank_of(a) != rank_of(b) || element_bits(a) != element_bits(b))
    return false;
  for (int axis = 0; axis < rank_of(a); axis++)
    if (a->shape[axis] != b->shape[axis] ||
        (a->shape[axis] > 1 && a->strides[axis] != b->strides[axis]))
      return false;
  return true;
}

/* Keeps the axes sorted, narrowest first. */
static void insert_axis(Search *search, Offset stride, Offset last) {
  if (!stride || !last) return;
  int place = search->count++;
  for (; place; place--) {
    const Axis before = search->axes[place - 1];
    if (before.stride < stride || (before.stride == stride && before.last <= last)) break;
    search->axes[place] = before;
  }
  search->axes[place] = (Axis){stride, last};
}

/* Adds the tensor's axes, and gives its lowest and its highest bit. */
static void add_footprint(Search *search, const Value *tensor, Offset *lowest, Offset *highest) {
  const int size = element_bits(tensor);
  *lowest = 8 * (Offset)tensor->address;
  *highest = *lowest + size - 1;
  insert_axis(search, 1, size - 1);
  for (int axis = 0; axis < rank_of(tensor); axis++) {
    const Offset stride = (Offset)tensor->strides[axis] * size, last = tensor->shape[axis] - 1;
    *(stride < 0 ? lowest : highest) += stride * last;
    insert_axis(search, stride < 0 ? -stride : stride, last);
  }
}

static void merge_axes(Search *search) {
  int count = 0;
  for (int i = 0; i < search->count; i++) {
    const Axis axis = search->axes[i];
    Axis *inner = count ? &search->axes[count - 1] : NULL;
    if (inner && axis.stride % inner->stride == 0 && axis.stride / inner->stride <= inner->last + 1)
      inner->last += axis.stride / inner->stride * axis.last;
    else
      search->axes[count++] = axis;
  }
  search->count = count;
}

static bool sums_to(Search *search, int depth, Offset left) {
  if (depth < 0) return left == 0;
  const Axis axis = search->axes[depth];
  const Offset excess = left - search->rests[depth], most = left / axis.stride;
  for (Offset n = excess > 0 ? (excess + axis.stride - 1) / axis.stride : 0;
       n <= most && n <= axis.last; n++)
    if (search->steps++ >= SEARCH_STEP_LIMIT || sums_to(search, depth - 1, left - n * axis.stride))
      return true;
  return false;
}

static Offset common_divisor(Offset a, Offset b) { return b ? common_divisor(b, a % b) : a; }

__attribute__((cold, noinline)) static bool share_memory(const Value *a, const Value *b) {
  if (has_no_elements(a) || has_no_elements(b)) return false;
  Search search;
  search.count = search.steps = 0;
  Offset low_a, high_a, low_b, high_b, reach = 0, divisor = 0;
  add_footprint(&search, a, &low_a, &high_a);
  add_footprint(&search, b, &low_b, &high_b);
  if (high_b < low_a || high_a < low_b) return false;
  const Offset distance = high_b - low_a;
  merge_axes(&search);
  for (int i = 0; i < search.count; i++) {
    search.rests[i] = reach;
    reach += search.axes[i].stride * search.axes[i].last;
  }
  for (int i = search.count - 1; i >= 0; i--) {
    divisor = common_divisor(search.axes[i].stride, divisor);
    if (distance % divisor > search.rests[i]) return false;
  }
  return sums_to(&search, search.count - 1, distance);
}

/* Whether `low` ends before `high` starts. A negative stride is left to share_memory. */
static bool lies_below(const Value *low, const Value *high) {
  int64_t signs = 0;
  uint64_t span = 1;
  for (int axis = 0; axis < rank_of(low); axis++) {
    signs |= low->strides[axis];
    span += (uint64_t)low->strides[axis] * (uint64_t)(low->shape[axis] - 1);
  }
  for (int axis = 0; axis < rank_of(high); axis++) signs |= high->strides[axis];
  return signs >= 0 && bytes_of(low, span) <= high->address - low->address;
}

__attribute__((noinline)) bool overlap_is_allowed(const Interface *interface, const Value *values) {
  for (Py_ssize_t i = 0; i < interface->pair_count; i++) {
    const Pair pair = interface->pairs[i];
    const Value *a = &values[pair.written], *b = &values[pair.other];
    if (a->kind <= NUMBER || b->kind <= NUMBER) continue;
    if (a->address <= b->address ? lies_below(a, b) : lies_below(b, a)) continue;
    if (!(pair.may_be_same_view && is_same_view(a, b)) && share_memory(a, b)) return false;
  }
  return true;
}
