/* Turns a plan's launch sites and tensor maps into driver calls. */
#include "launcher.h"

enum { MAX_LAUNCHES = 4096, MAX_CALL_PARAM_BYTES = 1 << 22, MAX_THREADS = 1024, MAX_CLUSTER = 16 };
enum { INVALID_VALUE = 1, NOT_FOUND = 500, SMALL_TENSOR_BYTES = 128 << 10 };

/* In the queue, each is followed by its attributes, and then by its parameters. */
typedef struct {
  const Site *site;
  LaunchConfig config;
} Queued;

static const void *within(const Site *site, uint32_t offset) { return (const char *)site + offset; }

static size_t queued_bytes(const Site *site) {
  return sizeof(Queued) + (size_t)site->attributes * sizeof(LaunchAttribute) +
         (size_t)site->padded_bytes;
}

static char *params_of(Queued *queued) {
  return (char *)((LaunchAttribute *)(queued + 1) + queued->site->attributes);
}

void queue_init(Queue *queue, bool pdl) {
  queue->start = queue->on_stack;
  queue->capacity = sizeof queue->on_stack;
  queue->used = 0;
  queue->requested = queue->param_bytes = 0;
  queue->pdl = pdl;
}

void queue_release(Queue *queue) {
  if (queue->start != queue->on_stack) free(queue->start);
}

static bool make_room(Queue *queue, size_t bytes) {
  if (queue->used + bytes <= queue->capacity) return true;
  size_t capacity = 2 * (queue->used + bytes);
  char *start = malloc(capacity);
  if (!start) return false;
  memcpy(start, queue->start, queue->used);
  queue_release(queue);
  queue->start = start;
  queue->capacity = capacity;
  return true;
}

static bool fits_limits(const LaunchConfig *config) {
  const uint32_t *grid = config->grid, *block = config->block;
  if (grid[0] > INT32_MAX || grid[1] > 65535 || grid[2] > 65535) return false;
  if (block[0] > MAX_THREADS || block[1] > MAX_THREADS || block[2] > 64) return false;
  uint32_t threads = block[0] * block[1] * block[2];
  return threads > 0 && threads <= MAX_THREADS;
}

static bool cluster_fits(const uint32_t cluster[3], const uint32_t grid[3]) {
  for (int axis = 0; axis < 3; axis++)
    if (cluster[axis] != 1 &&
        (!cluster[axis] || cluster[axis] > MAX_CLUSTER || grid[axis] % cluster[axis]))
      return false;
  return cluster[0] * cluster[1] * cluster[2] <= MAX_CLUSTER;
}

/* In blocks. 1 also stands for a size that cluster_fits will refuse, unless the grid is empty. */
static uint32_t cluster_size(const Site *site, const uint64_t *registers) {
  const AttributeSource *sources = within(site, site->attributes_at);
  for (int64_t i = 0; i < site->attributes; i++) {
    if (sources[i].id != ATTRIBUTE_CLUSTER) continue;
    uint64_t size = 1;
    for (int axis = 0; axis < 3; axis++)
      if ((size *= (uint32_t)registers[sources[i].sources[axis]]) > MAX_CLUSTER) return 1;
    return (uint32_t)size;
  }
  return 1;
}

static bool fill_attributes(Queued *queued, const uint64_t *registers, bool pdl) {
  LaunchAttribute *attribute = (LaunchAttribute *)(queued + 1);
  const AttributeSource *sources = within(queued->site, queued->site->attributes_at);
  queued->config.attribute_count = 0;
  for (int64_t i = 0; i < queued->site->attributes; i++) {
    const AttributeSource *source = &sources[i];
    *attribute = (LaunchAttribute){.id = (uint32_t)source->id};
    for (int word = 0; word < source->count; word++)
      attribute->value[word] = (uint32_t)registers[source->sources[word]];
    if (source->id == ATTRIBUTE_CLUSTER && !cluster_fits(attribute->value, queued->config.grid))
      return false;
    bool is_switch = source->id == ATTRIBUTE_PDL || source->id == ATTRIBUTE_COOPERATIVE;
    if ((is_switch && !attribute->value[0]) || (source->id == ATTRIBUTE_PDL && !pdl)) continue;
    attribute++;
    queued->config.attribute_count++;
  }
  return true;
}

void fill_fields(char *params, const Field *fields, size_t count, const uint64_t *registers) {
  for (size_t i = 0; i < count; i++) {
    const Field field = fields[i];
    /* Constant sizes become single stores. Every host that CUDA runs on is little-endian. */
    if (field.size == 8)
      memcpy(params + field.offset, &registers[field.source], 8);
    else if (field.size == 4)
      memcpy(params + field.offset, &registers[field.source], 4);
    else
      memcpy(params + field.offset, &registers[field.source], field.size);
  }
}

Verdict queue_add(Queue *queue, const Site *site, const uint64_t *registers) {
  queue->param_bytes += site->param_bytes;
  if (++queue->requested > MAX_LAUNCHES || queue->param_bytes > MAX_CALL_PARAM_BYTES)
    return REFUSED;
  if (!make_room(queue, queued_bytes(site))) return UNDECIDED;
  Queued *queued = (Queued *)(queue->start + queue->used);
  LaunchConfig *config = &queued->config;
  queued->site = site;
  for (int axis = 0; axis < 3; axis++) {
    config->grid[axis] = (uint32_t)registers[site->grid[axis]];
    config->block[axis] = (uint32_t)registers[site->block[axis]];
  }
  if (site->cluster_limit < MAX_CLUSTER) {
    const uint32_t size = cluster_size(site, registers);
    if (size > 1 && size > site->cluster_limit) return site->cluster_limit ? REFUSED : UNDECIDED;
  }
  if (!config->grid[0] || !config->grid[1] || !config->grid[2]) return ACCEPTED;
  if (registers[site->shared_bytes] > site->shared_limit || !fits_limits(config) ||
      !fill_attributes(queued, registers, queue->pdl))
    return REFUSED;
  config->shared_bytes = (uint32_t)registers[site->shared_bytes];
  memcpy(params_of(queued), within(site, site->blank_params_at), site->padded_bytes);
  fill_fields(params_of(queued), within(site, site->fields_at), site->fields, registers);
  queue->used += queued_bytes(site);
  return ACCEPTED;
}

uint32_t find_address_fields(const Queue *queue, Field *found) {
  uint32_t count = 0;
  for (size_t offset = 0; offset < queue->used;) {
    Queued *queued = (Queued *)(queue->start + offset);
    const Field *fields = within(queued->site, queued->site->fields_at);
    for (int i = 0; i < queued->site->fields; i++) {
      Field field = fields[i];
      field.offset += (uint16_t)(params_of(queued) - queue->start);
      if (field.holds_address && found) found[count] = field;
      count += field.holds_address;
    }
    offset += queued_bytes(queued->site);
  }
  return count;
}

/* The workspace's parameter holds its size, and gets its address. */
__attribute__((cold, noinline)) static int launch_with_workspace(Queued *queued, void **params) {
  uint64_t *address = params[queued->site->workspace - 1];
  if (!driver.allocate || !driver.release) return NOT_FOUND;
  int status = driver.allocate(address, *address, queued->config.stream);
  if (status) return status;
  status = driver.launch(&queued->config, (void *)(uintptr_t)queued->site->function, params, NULL);
  const int released = driver.release(*address, queued->config.stream);
  return status ? status : released;
}

int queue_launch(Queue *queue, void *stream, int *done) {
  void *pointers[MAX_PARAMS];
  *done = 0;
  for (size_t offset = 0; offset < queue->used; ++*done) {
    Queued *queued = (Queued *)(queue->start + offset);
    const Site *site = queued->site;
    char *params = params_of(queued);
    const uint16_t *offsets = within(site, site->offsets_at);
    for (int64_t i = 0; i < site->params; i++) pointers[i] = params + offsets[i];
    queued->config.stream = stream;
    queued->config.attributes = (LaunchAttribute *)(queued + 1);
    int status = site->workspace ? launch_with_workspace(queued, pointers)
                                 : driver.launch(&queued->config, (void *)(uintptr_t)site->function,
                                                 site->params ? pointers : NULL, NULL);
    if (status) return status;
    offset += queued_bytes(site);
  }
  return 0;
}

static bool spans_little(uint32_t data_type, int64_t rank, const uint64_t *dims,
                         const uint64_t *strides) {
  static const uint8_t element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  double bytes = data_type < sizeof element_bytes ? (double)dims[0] * element_bytes[data_type]
                                                  : (double)(dims[0] / 2);
  for (int axis = 1; axis < rank; axis++)
    bytes += ((double)dims[axis] - 1) * (double)strides[axis - 1];
  return bytes < SMALL_TENSOR_BYTES;
}

Verdict encode_tensor_map(const MapSite *site, uint64_t *registers, bool mend_small) {
  _Alignas(128) uint64_t map[16];
  uint64_t dims[5] = {0}, strides[5] = {0};
  uint32_t box[5] = {0}, element_strides[5] = {0};
  for (int axis = 0; axis < site->rank; axis++) {
    dims[axis] = registers[site->dims[axis]];
    if (axis) strides[axis - 1] = registers[site->strides[axis - 1]];
    box[axis] = (uint32_t)registers[site->box[axis]];
    element_strides[axis] = (uint32_t)registers[site->element_strides[axis]];
  }
  const uint32_t data_type = (uint32_t)registers[site->data_type];
  void *const address = (void *)(uintptr_t)registers[site->address];
  const uint32_t rank = (uint32_t)site->rank, interleave = (uint32_t)registers[site->interleave],
                 swizzle = (uint32_t)registers[site->swizzle],
                 promotion = (uint32_t)registers[site->l2_promotion],
                 fill = (uint32_t)registers[site->oob_fill];
  int status = NOT_FOUND;
  if (!site->is_im2col) {
    status = driver.encode_tiled(map, data_type, rank, address, dims, strides, box, element_strides,
                                 interleave, swizzle, promotion, fill);
  } else if (driver.encode_im2col) {
    int32_t lower[3] = {0}, upper[3] = {0};
    for (int axis = 0; axis < site->rank - 2; axis++) {
      lower[axis] = (int32_t)registers[site->lower_corner[axis]];
      upper[axis] = (int32_t)registers[site->upper_corner[axis]];
    }
    status =
        driver.encode_im2col(map, data_type, rank, address, dims, strides, lower, upper, box[0],
                             box[1], element_strides, interleave, swizzle, promotion, fill);
  }
  if (status) return status == INVALID_VALUE ? REFUSED : UNDECIDED;
  /* On Blackwell, the driver sets a bit that makes small tensors fault now and then. */
  if (mend_small && spans_little(data_type, site->rank, dims, strides))
    map[1] &= ~((uint64_t)1 << 21);
  memcpy(registers + site->result, map, sizeof map);
  return ACCEPTED;
}
