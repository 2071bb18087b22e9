/* Remembers the launches of calls that repeat.
 *
 * What a call's checks and plan find depends only on its sizes, its scalars, its context and its
 * addresses. So where all but the addresses are as before, only those need be checked and put in. */
#include "launcher.h"

/* A repeat keeps its plan's registers, and a plan with a cost model has thousands. */
enum { REPEAT_SLOTS = 256, MAX_REPEAT_BYTES = 65536 };

typedef struct {
  uint32_t leaf, low_bits; /* those under `align_mask`, which decided among the candidates */
} Address;

typedef struct {
  uint64_t written_bytes, other_bytes;
  uint32_t written, other;
} Apart;

struct Repeat {
  const Candidate *candidate; /* It holds a reference to the capsule. */
  uint32_t align_mask, address_count, apart_count, patch_count, queue_bytes;
  uint64_t *registers;
  char *queue;
  Address *addresses;
  Apart *apart;
  Field *patches; /* at offsets into the queue */
  size_t key_count;
  int64_t key[];
};

void make_repeat_key(const Interface *interface, const Call *call, uint64_t context,
                     uint64_t deciding_context, RepeatKey *key) {
  int64_t *word = key->words;
  uint64_t hash = 0;
#define ADD(value) (hash = hash * 33 + (uint64_t)(*word++ = (int64_t)(value)))
  ADD(context);
  ADD(deciding_context);
  ADD(call->device * 2 + call->pdl);
  for (const Value *value = call->values, *end = value + interface->leaves; value < end; value++) {
    if (value->kind == ABSENT) {
      ADD(ABSENT);
      continue;
    }
    ADD(value->kind | value->read_only << 32); /* For a number, that is its form. */
    if (value->kind == NUMBER) {
      ADD(value->integer);
      continue;
    }
    for (int axis = 0; axis < rank_of(value); axis++) {
      ADD(value->shape[axis]);
      ADD(value->strides[axis]);
    }
  }
#undef ADD
  key->count = (size_t)(word - key->words);
  key->hash = (uint32_t)((hash ^ hash >> 32) * 0x9E3779B97F4A7C15 >> 32);
}

static RepeatSlot *slot_of(const Repeats *repeats, const RepeatKey *key) {
  return &repeats->slots[key->hash / (UINT32_MAX / REPEAT_SLOTS + 1)];
}

const Candidate *repeat_launches(Repeats *repeats, const Interface *interface, const RepeatKey *key,
                                 const Value *values, Queue *queue) {
  RepeatSlot *slot = repeats->slots ? slot_of(repeats, key) : NULL;
  Repeat *repeat = slot ? slot->repeat : NULL;
  if (!repeat || repeat->key_count != key->count) return NULL;
  int64_t difference = 0;
  for (size_t i = 0; i < key->count; i++) difference |= repeat->key[i] ^ key->words[i];
  if (difference) return NULL;
  slot->last_miss = 0;

  uint64_t *registers = repeat->registers; /* The GIL keeps other threads out of them. */
  for (uint32_t i = 0; i < repeat->address_count; i++) {
    const uint64_t address = registers[i] = values[repeat->addresses[i].leaf].address;
    difference |= (address == 0) | ((address & repeat->align_mask) ^ repeat->addresses[i].low_bits);
  }
  bool near = false;
  for (const Apart *pair = repeat->apart, *end = pair + repeat->apart_count; pair < end; pair++) {
    const uint64_t distance = values[pair->other].address - values[pair->written].address;
    near |= (distance < pair->written_bytes) | (-distance < pair->other_bytes);
  }
  if (difference || (near && !overlap_is_allowed(interface, values))) return NULL;
  const Program *steps = &repeat->candidate->readdressing;
  if (steps->code->operation != OP_stop &&
      run_steps(repeat->candidate, steps, registers, NULL, true) != ACCEPTED)
    return NULL;
  memcpy(queue->start, repeat->queue, queue->used = repeat->queue_bytes);
  fill_fields(queue->start, repeat->patches, repeat->patch_count, registers);
  return repeat->candidate;
}

/* 0 for a tensor that is empty or has a negative stride. Those are left to the full checks. */
static uint64_t bytes_spanned(const Value *tensor) {
  uint64_t span = 1;
  for (int axis = 0; axis < rank_of(tensor); axis++) {
    if (!tensor->shape[axis] || (tensor->shape[axis] > 1 && tensor->strides[axis] < 0)) return 0;
    span += (uint64_t)tensor->strides[axis] * (uint64_t)(tensor->shape[axis] - 1);
  }
  return bytes_of(tensor, span);
}

static uint32_t align_mask_of(const Signature *signature) {
  uint64_t mask = 0;
  for (int i = 0; i < signature->count.tensors; i++) mask |= signature->tensors[i].align - 1;
  for (int i = 0; i < signature->count.pointers; i++) mask |= signature->pointers[i].align - 1;
  return (uint32_t)mask;
}

static void free_repeat(Repeat *repeat) {
  if (repeat) Py_DECREF(repeat->candidate->capsule);
  free(repeat);
}

static void *carve(char **cursor, size_t bytes) {
  void *start = *cursor;
  *cursor += (bytes + 7) & ~(size_t)7;
  return start;
}

void remember_launches(Repeats *repeats, const Interface *interface, const RepeatKey *key,
                       const Value *values, const Route *route, Py_ssize_t chosen,
                       const uint64_t *registers, const Queue *queue) {
  if (!repeats->slots && !(repeats->slots = calloc(REPEAT_SLOTS, sizeof *repeats->slots))) return;
  /* A call with a counter in it never comes again, and must not pay for being stored. */
  RepeatSlot *slot = slot_of(repeats, key);
  const bool is_second = slot->last_miss == (key->hash | 1);
  slot->last_miss = key->hash | 1;
  if (!is_second || queue->used > sizeof queue->on_stack) return;

  const Candidate *candidate = route->candidates[chosen];
  const Signature *signature = &candidate->signature;
  Repeat head = {.candidate = candidate, .key_count = key->count};
  for (Py_ssize_t i = 0; i <= chosen; i++) {
    if (!route->candidates[i]->head.repeatable) return;
    head.align_mask |= align_mask_of(&route->candidates[i]->signature);
  }
  for (int i = 0; i < signature->count.tensors; i++)
    if (!bytes_spanned(&values[signature->tensors[i].leaf])) return;
  for (int i = 0; i < signature->count.pointers; i++)
    if (!values[signature->pointers[i].leaf].address) return;
  head.address_count = signature->count.tensors + signature->count.pointers;
  head.patch_count = find_address_fields(queue, NULL);
  head.queue_bytes = (uint32_t)queue->used;
  const size_t key_bytes = key->count * 8, register_bytes = candidate->head.registers * 8u;
  const size_t bytes = sizeof head + key_bytes + register_bytes + queue->used +
                       head.address_count * sizeof(Address) + head.patch_count * sizeof(Field) +
                       (size_t)interface->pair_count * sizeof(Apart);
  Repeat *repeat = bytes <= MAX_REPEAT_BYTES ? malloc(bytes) : NULL;
  if (!repeat) return;

  *repeat = head;
  char *cursor = (char *)repeat->key;
  memcpy(carve(&cursor, key_bytes), key->words, key_bytes);
  repeat->addresses = carve(&cursor, head.address_count * sizeof(Address));
  repeat->patches = carve(&cursor, head.patch_count * sizeof(Field));
  repeat->queue = memcpy(carve(&cursor, queue->used), queue->start, queue->used);
  repeat->registers = memcpy(carve(&cursor, register_bytes), registers, register_bytes);
  repeat->apart = (Apart *)cursor;
  find_address_fields(queue, repeat->patches);
  for (uint32_t i = 0, tensors = signature->count.tensors; i < head.address_count; i++) {
    const uint32_t leaf =
        i < tensors ? signature->tensors[i].leaf : (uint32_t)signature->pointers[i - tensors].leaf;
    repeat->addresses[i] = (Address){leaf, values[leaf].address & head.align_mask};
  }
  for (Py_ssize_t i = 0; i < interface->pair_count; i++) {
    const Pair pair = interface->pairs[i];
    const Value *written = &values[pair.written], *other = &values[pair.other];
    if (written->kind > NUMBER && other->kind > NUMBER)
      repeat->apart[repeat->apart_count++] =
          (Apart){bytes_spanned(written), bytes_spanned(other), pair.written, pair.other};
  }
  Py_INCREF(candidate->capsule);
  free_repeat(slot->repeat);
  *slot = (RepeatSlot){.repeat = repeat};
}

void repeats_release(Repeats *repeats) {
  for (int i = 0; repeats->slots && i < REPEAT_SLOTS; i++) free_repeat(repeats->slots[i].repeat);
  free(repeats->slots);
}
