/* Remembers which candidates to try for a call.
 *
 * Python answers for a whole cell: ranges of features round one call. Their ends become borders,
 * and a call's key is the border at or below each of its features. Later borders only split a
 * key's region, and the lowest part keeps the key, so an entry never goes wrong. */
#include "launcher.h"

enum { KEY_HEAD = 2, MAX_ROUTES = 1 << 16, CACHE_LINE = 64, MAX_PREFETCH = 1024 };

/* The twin of `feature_value` in search.py. */
static int64_t feature_of(const Value *value, int part) {
  if (part == FEATURE_KIND) return value->kind;
  if (part == FEATURE_VALUE)
    return value->kind == NUMBER && value->form == SIGNED ? (int64_t)value->integer : 0;
  return value->kind > NUMBER && part < value->kind % KINDS_PER_DTYPE ? value->shape[part] : 0;
}

static Py_ssize_t border_below(const Feature *feature, int64_t value) {
  const int64_t *border = feature->borders;
  /* No branch depends on the value, so changing sizes cost no misprediction. */
  for (Py_ssize_t count = feature->count; count > 1; count -= count / 2) {
    __builtin_prefetch(border + count / 4);
    __builtin_prefetch(border + count / 2 + count / 4);
    border += border[count / 2] <= value ? count / 2 : 0;
  }
  return border - feature->borders;
}

static uint32_t make_key(const Routes *routes, const Call *call, uint64_t context, int64_t *key) {
  key[0] = (int64_t)context;
  key[1] = call->device;
  uint64_t hash = context * 64 + (uint64_t)call->device;
  for (int i = 0; i < routes->feature_count; i++) {
    const Feature *feature = &routes->features[i];
    int64_t value = feature_of(&call->values[feature->leaf], feature->part);
    key[KEY_HEAD + i] = feature->borders[border_below(feature, value)];
    hash = (hash ^ hash >> 29 ^ (uint64_t)key[KEY_HEAD + i]) * 0x9E3779B97F4A7C15;
  }
  return (uint32_t)(hash ^ hash >> 32);
}

static size_t key_bytes(const Routes *routes) {
  return (size_t)(KEY_HEAD + routes->feature_count) * sizeof(int64_t);
}

static bool same_key(const Routes *routes, const int64_t *a, const int64_t *b) {
  int64_t difference = 0;
  for (int i = 0; i < KEY_HEAD + routes->feature_count; i++) difference |= a[i] ^ b[i];
  return !difference;
}

static Slot *find_slot(const Routes *routes, uint32_t hash, const int64_t *key) {
  for (size_t index = hash;; index++) {
    Slot *slot = &routes->slots[index & (routes->capacity - 1)];
    if (!slot->route) return slot;
    if (slot->hash != hash) continue;
    /* Fetched together, these lines cost about one cache miss instead of one each. */
    __builtin_prefetch(slot->route);
    for (size_t offset = 0; offset < slot->first_bytes; offset += CACHE_LINE)
      __builtin_prefetch((const char *)slot->first + offset);
    if (same_key(routes, slot->route->key, key)) return slot;
  }
}

const Route *routes_find(const Routes *routes, const Call *call, uint64_t deciding_context) {
  if (!routes->count) return NULL;
  int64_t key[KEY_HEAD + MAX_FEATURES];
  return find_slot(routes, make_key(routes, call, deciding_context, key), key)->route;
}

static void free_route(Route *route) {
  if (!route) return;
  for (Py_ssize_t i = 0; i < route->count; i++) Py_DECREF(route->candidates[i]->capsule);
  free(route);
}

static void forget_routes(Routes *routes) {
  for (size_t i = 0; i < routes->capacity; i++) free_route(routes->slots[i].route);
  free(routes->slots);
  routes->slots = NULL;
  routes->capacity = routes->count = 0;
}

void routes_release(Routes *routes) {
  forget_routes(routes);
  for (int i = 0; i < routes->feature_count; i++) free(routes->features[i].borders);
  free(routes->features);
}

static Feature *find_feature(Routes *routes, int leaf, int part) {
  for (int i = 0; i < routes->feature_count; i++)
    if (routes->features[i].leaf == leaf && routes->features[i].part == part)
      return &routes->features[i];
  Feature *features =
      realloc(routes->features, (size_t)(routes->feature_count + 1) * sizeof *features);
  if (!features) return NULL;
  routes->features = features;
  int64_t *borders = malloc(sizeof *borders);
  if (!borders) return NULL;
  *borders = INT64_MIN;
  forget_routes(routes); /* Their keys are now one word short. */
  features[routes->feature_count] = (Feature){leaf, part, 1, borders};
  return &features[routes->feature_count++];
}

static bool add_border(Feature *feature, int64_t border) {
  Py_ssize_t place = border_below(feature, border) + 1;
  if (feature->borders[place - 1] == border) return true;
  int64_t *borders = realloc(feature->borders, (size_t)(feature->count + 1) * sizeof *borders);
  if (!borders) return false;
  memmove(borders + place + 1, borders + place, (size_t)(feature->count - place) * sizeof *borders);
  borders[place] = border;
  feature->borders = borders;
  feature->count++;
  return true;
}

int routes_add_cell(Routes *routes, const Interface *interface, PyObject *cell) {
  for (Py_ssize_t i = 0; i < PyList_Size(cell); i++) {
    int leaf, part;
    long long low, high;
    if (!PyArg_ParseTuple(PyList_GetItem(cell, i), "iiLL", &leaf, &part, &low, &high)) return -1;
    if (leaf < 0 || leaf >= interface->leaves || part < FEATURE_KIND || part >= MAX_RANK) {
      PyErr_SetString(PyExc_ValueError, "no such feature");
      return -1;
    }
    Feature *feature = find_feature(routes, leaf, part);
    if (!feature || !add_border(feature, low) ||
        (high < INT64_MAX && !add_border(feature, high + 1))) {
      PyErr_NoMemory();
      return -1;
    }
  }
  return 0;
}

static bool make_room_for_route(Routes *routes) {
  if (routes->count == MAX_ROUTES) forget_routes(routes);
  if (3 * routes->count < routes->capacity) return true;
  Routes old = *routes;
  size_t capacity = old.capacity ? 2 * old.capacity : 8;
  Slot *slots = calloc(capacity, sizeof *slots);
  if (!slots) return false;
  routes->slots = slots;
  routes->capacity = capacity;
  for (size_t i = 0; i < old.capacity; i++)
    if (old.slots[i].route)
      *find_slot(routes, old.slots[i].hash, old.slots[i].route->key) = old.slots[i];
  free(old.slots);
  return true;
}

int routes_add(Routes *routes, const Call *call, uint64_t deciding_context, const Route *head,
               PyObject *candidates) {
  const Py_ssize_t count = candidates ? PyList_Size(candidates) : 0;
  const size_t output_bytes = (size_t)head->output_count * sizeof(Output);
  const size_t bytes =
      sizeof(Route) + key_bytes(routes) + (size_t)count * sizeof(Candidate *) + output_bytes;
  Route *route = make_room_for_route(routes) ? calloc(1, bytes) : NULL;
  if (!route) {
    PyErr_NoMemory();
    return -1;
  }
  *route = *head;
  Slot filled = {.route = route};
  filled.hash = make_key(routes, call, deciding_context, route->key);
  route->candidates = (Candidate **)((char *)route->key + key_bytes(routes));
  if (output_bytes) route->outputs = memcpy(route->candidates + count, head->outputs, output_bytes);
  for (; route->count < count; route->count++) {
    Candidate *candidate = candidate_of(PyList_GetItem(candidates, route->count));
    if (!candidate) {
      free_route(route);
      return -1;
    }
    Py_INCREF(candidate->capsule);
    route->candidates[route->count] = candidate;
  }
  if (count) {
    filled.first = route->candidates[0];
    filled.first_bytes = filled.first->bytes < MAX_PREFETCH ? filled.first->bytes : MAX_PREFETCH;
  }
  Slot *slot = find_slot(routes, filled.hash, route->key);
  routes->count += !slot->route;
  free_route(slot->route);
  *slot = filled;
  return 0;
}
