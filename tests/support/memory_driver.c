/* The recording driver, with memory and a stream. Any launch is taken to be float16 rmsnorm, and is
 * computed on the CPU from the addresses in its parameters, unless LAUNCHES_DO_NOTHING is set. */
#define cuGetProcAddress_v2 recording_entry_point
#include "recording_driver.c"
#undef cuGetProcAddress_v2

#include <math.h>

enum { MAX_BLOCKS = 16 };
static struct {
  _Float16 *values;
  size_t bytes;
} blocks[MAX_BLOCKS];
static uint64_t block_count;

static size_t block_at(uint64_t address) { return (address >> 32) % MAX_BLOCKS; }

static int allocate(uint64_t *address, size_t bytes) {
  if (!current_context()) return INVALID_CONTEXT;
  size_t index = block_at(*address = ++block_count << 32);
  blocks[index].values = malloc(blocks[index].bytes = bytes);
  return 0;
}

static int to_device(uint64_t address, const void *host, size_t bytes) {
  if (bytes > blocks[block_at(address)].bytes) return INVALID_VALUE;
  return memcpy(blocks[block_at(address)].values, host, bytes), 0;
}

static int to_host(void *host, uint64_t address, size_t bytes) {
  if (bytes > blocks[block_at(address)].bytes) return INVALID_VALUE;
  return memcpy(host, blocks[block_at(address)].values, bytes), 0;
}

static int new_stream(uint64_t *stream, unsigned flags) { return *stream = 0x5EED, 0; }

static int synchronise(uint64_t stream) { return stream == 0x5EED ? 0 : INVALID_HANDLE; }

static int launch_rmsnorm(const Config *config, Function *function, unsigned char **params, void **extra) {
  int status = cuLaunchKernelEx(config, function, params, extra);
  if (status || getenv("LAUNCHES_DO_NOTHING")) return status;
  size_t x = block_at(*(uint64_t *)params[0]), weight = block_at(*(uint64_t *)params[1]);
  size_t out = block_at(*(uint64_t *)params[2]), hidden = blocks[weight].bytes / 2;
  for (size_t start = 0; start < blocks[x].bytes / 2; start += hidden) {
    const _Float16 *row = blocks[x].values + start;
    float sum = 0;
    for (size_t i = 0; i < hidden; i++) sum += (float)row[i] * (float)row[i];
    float scale = 1 / sqrtf(sum / (float)hidden + 1e-6f);
    for (size_t i = 0; i < hidden; i++)
      blocks[out].values[start + i] = (_Float16)((float)row[i] * scale * (float)blocks[weight].values[i]);
  }
  return 0;
}

int cuGetProcAddress_v2(const char *name, void **address, int version, uint64_t flags, int *found) {
  static const struct {
    const char *name;
    void *address;
  } table[] = {
      {"cuGetProcAddress", cuGetProcAddress_v2}, {"cuMemAlloc", allocate},
      {"cuMemcpyHtoD", to_device}, {"cuMemcpyDtoH", to_host}, {"cuStreamCreate", new_stream},
      {"cuStreamSynchronize", synchronise}, {"cuLaunchKernelEx", launch_rmsnorm},
  };
  for (size_t i = 0; i < sizeof table / sizeof *table; i++)
    if (!strcmp(name, table[i].name)) {
      if (found) *found = 0;
      return *address = table[i].address, 0;
    }
  return recording_entry_point(name, address, version, flags, found);
}
