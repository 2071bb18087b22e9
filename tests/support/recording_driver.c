/* A libcuda.so.1 that runs nothing and writes down what it is asked. The real cuda-bindings load
 * it, so it sits under both evaluators. recording_driver.py controls it. */
#define _GNU_SOURCE
#include <elf.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_CONTEXT = 201 };
enum { INVALID_HANDLE = 400, NOT_FOUND = 500, MAX_DEVICES = 8, MAX_PARAMS = 1024 };

typedef struct {
  int major, minor, sm_count, shared_bytes;
  char name[64];
} Device;

typedef struct {
  unsigned long long id;
  int device, sm_count;
} Context;

typedef struct {
  const char* image;
  Context* context;
  int number;
} Module;

typedef struct {
  Module* module;
  char* name;
  int count, sizes[MAX_PARAMS], shared_limit;
} Function;

typedef struct {
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  struct {
    uint32_t id, padding, value[16];
  }* attributes;
  uint32_t attribute_count;
} Config;

Device devices[MAX_DEVICES] = {{9, 0, 132, 232448, "Recording H100"}};
int device_count = 1, driver_version = 13000;
int recording = 1, launch_status, launches_before_failure, load_microseconds;
volatile int launch_blocks, launches_blocked;
long long launch_count;

static Context* primary[MAX_DEVICES];
static unsigned long long last_id, oldest_live_id = 1;
static int module_count;
static pid_t initialised_by;
static __thread Context* stack[16];
static __thread int depth;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE* log_file;
static char* log_text;
static size_t log_size;

static void begin(const char* call) {
  pthread_mutex_lock(&lock);
  if (!log_file) log_file = open_memstream(&log_text, &log_size);
  fprintf(log_file, "{\"call\": \"%s\"", call);
}

static void end(void) {
  fputs("}\n", log_file);
  pthread_mutex_unlock(&lock);
}

static void note(const char* call, const char* format, ...) {
  if (!recording) return;
  va_list args;
  va_start(args, format);
  begin(call);
  vfprintf(log_file, format, args);
  end();
  va_end(args);
}

/* The caller frees the text. */
char* take_log(void) {
  pthread_mutex_lock(&lock);
  char* text = log_file ? (fclose(log_file), log_text) : strdup("");
  log_file = NULL;
  pthread_mutex_unlock(&lock);
  return text;
}

void destroy_contexts(void) {
  memset(primary, 0, sizeof primary);
  oldest_live_id = last_id + 1;
  depth = 0;
}

Context* new_context(int device, int sm_count) {
  static Context pool[1 << 16];
  unsigned long long id = __atomic_add_fetch(&last_id, 1, __ATOMIC_SEQ_CST);
  pool[id % (1 << 16)] = (Context){id, device, sm_count};
  return &pool[id % (1 << 16)];
}

static Context* live(Context* context) {
  return context && context->id >= oldest_live_id ? context : NULL;
}

Context* current_context(void) { return depth ? live(stack[depth - 1]) : NULL; }

int cuInit(unsigned flags) {
  note("cuInit", "");
  if (!initialised_by) initialised_by = getpid();
  return initialised_by == getpid() ? 0 : NOT_INITIALIZED;
}

int cuDriverGetVersion(int* version) { return *version = driver_version, 0; }

int cuDeviceGetCount(int* count) {
  *count = device_count;
  return initialised_by ? 0 : NOT_INITIALIZED;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < device_count ? 0 : INVALID_DEVICE;
}

int cuDeviceGetName(char* name, int length, int device) {
  return snprintf(name, (size_t)length, "%s", devices[device].name), 0;
}

int cuDeviceGetAttribute(int* value, int key, int ordinal) {
  const Device* device = &devices[ordinal];
  switch (key) {
    case 16: return *value = device->sm_count, 0;
    case 38: return *value = 50 << 20, 0;
    case 75: return *value = device->major, 0;
    case 76: return *value = device->minor, 0;
    case 81: return *value = device->shared_bytes + 1024, 0;
    case 97: return *value = device->shared_bytes, 0;
  }
  return INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
  note("cuDevicePrimaryCtxRetain", ", \"device\": %d", device);
  pthread_mutex_lock(&lock);
  if (!primary[device]) primary[device] = new_context(device, devices[device].sm_count);
  *context = primary[device];
  pthread_mutex_unlock(&lock);
  return 0;
}

int cuCtxGetCurrent(Context** context) { return *context = current_context(), 0; }

int cuCtxSetCurrent(Context* context) { return stack[0] = context, depth = context != NULL, 0; }

int cuCtxPushCurrent(Context* context) {
  if (!live(context) || depth == 16) return INVALID_CONTEXT;
  return stack[depth++] = context, 0;
}

int cuCtxPopCurrent(Context** context) {
  return depth ? *context = stack[--depth], 0 : INVALID_CONTEXT;
}

int cuCtxGetId(Context* context, unsigned long long* id) {
  context = context ? live(context) : current_context();
  return context ? *id = context->id, 0 : INVALID_CONTEXT;
}

int cuCtxGetDevice(int* device) {
  return current_context() ? *device = current_context()->device, 0 : INVALID_CONTEXT;
}

int cuCtxGetDevResource(Context* context, char* resource, int kind) {
  memcpy(resource, &kind, 4);
  return memcpy(resource + 96, &context->sm_count, 4), 0;
}

/* An address names its device in bits 44 to 46. */
int cuPointerGetAttribute(int* value, int key, uint64_t address) {
  return key == 9 ? *value = (int)(address >> 44 & 7), 0 : INVALID_VALUE;
}

int cuModuleLoadData(Module** module, const char* image) {
  if (!current_context()) return INVALID_CONTEXT;
  usleep((unsigned)load_microseconds);
  *module = malloc(sizeof **module);
  **module =
      (Module){image, current_context(), __atomic_add_fetch(&module_count, 1, __ATOMIC_SEQ_CST)};
  note("cuModuleLoadData", ", \"module\": %d, \"device\": %d, \"sm\": %d", (*module)->number,
       current_context()->device, (unsigned char)image[image[8] >= 8 ? 49 : 48]);
  return 0;
}

int cuModuleUnload(Module* module) { return note("cuModuleUnload", ""), 0; }

static void read_params(const unsigned char* record, size_t size, Function* function) {
  for (const unsigned char* stop = record + size; record < stop; record += 4) {
    if (record[0] != 4) continue;
    if (record[1] == 0x17 || record[1] == 0x45) {
      int ordinal = record[8] | record[9] << 8;
      uint32_t packed;
      memcpy(&packed, record + 12, 4);
      function->sizes[ordinal] = (int)(record[1] == 0x17 ? packed >> 18 : packed & 0xFFFF);
      function->count++;
    }
    record += record[2] | record[3] << 8;
  }
}

int cuModuleGetFunction(Function** result, Module* module, const char* name) {
  const Elf64_Ehdr* header = (const Elf64_Ehdr*)module->image;
  const Elf64_Shdr* sections = (const Elf64_Shdr*)(module->image + header->e_shoff);
  const char* names = module->image + sections[header->e_shstrndx].sh_offset;
  for (int i = 0; i < header->e_shnum; i++) {
    const char* section = names + sections[i].sh_name;
    if (!strncmp(section, ".nv.info.", 9) && !strcmp(section + 9, name)) {
      Function* function = *result = calloc(1, sizeof *function);
      *function = (Function){module, strdup(name), .shared_limit = 48 << 10};
      read_params((const unsigned char*)module->image + sections[i].sh_offset, sections[i].sh_size,
                  function);
      return 0;
    }
  }
  return NOT_FOUND;
}

int cuFuncLoad(Function* function) { return note("cuFuncLoad", ""), 0; }

int cuFuncGetParamInfo(Function* function, size_t index, size_t* offset, size_t* size) {
  if (index >= (size_t)function->count) return INVALID_VALUE;
  return *offset = 0, *size = (size_t)function->sizes[index], 0;
}

int cuFuncSetAttribute(Function* function, int key, int value) {
  if (key == 8) function->shared_limit = value;
  return note("cuFuncSetAttribute", ", \"key\": %d, \"value\": %d", key, value), 0;
}

/* Two SMs are left out of every cluster, as on real chips. */
int cuOccupancyMaxActiveClusters(int* count, Function* function, const Config* config) {
  return *count = (function->module->context->sm_count - 2) / (int)config->attributes[0].value[0],
         0;
}

/* The descriptor holds the arguments in order, with bit 21 of its second word set. */
int cuTensorMapEncodeTiled(uint64_t* map, int type, uint32_t rank, uint64_t address,
                           const uint64_t* dims, const uint64_t* strides, const uint32_t* box,
                           const uint32_t* steps, int interleave, int swizzle, int promotion,
                           int fill) {
  if (!current_context()) return INVALID_CONTEXT;
  if ((uintptr_t)map % 64 || address % 16 || rank < 1 || rank > 5) return INVALID_VALUE;
  memset(map, 0, 128);
  map[0] = address;
  map[1] = 1 << 21 | (uint64_t)(uint8_t)type | rank << 8;
  for (uint32_t i = 0; i < rank; i++) {
    if (!dims[i] || dims[i] > 1ull << 32 || (i && strides[i - 1] % 16)) return INVALID_VALUE;
    map[2 + i] = dims[i];
    if (i) map[6 + i] = strides[i - 1];
    map[11] |= (uint64_t)(box[i] & 511) << 12 * i;
    map[12] |= (uint64_t)(steps[i] & 15) << 4 * i;
  }
  map[13] = (uint8_t)interleave | (uint8_t)swizzle << 8 | (uint8_t)promotion << 16 |
            (uint64_t)(uint8_t)fill << 24;
  return 0;
}

static void note_launch(const Config* config, const Function* function, unsigned char** params) {
  begin("cuLaunchKernelEx");
  fprintf(log_file, ", \"function\": \"%s\", \"module\": %d, \"device\": %d, \"stream\": %lu",
          function->name, function->module->number, function->module->context->device,
          (uintptr_t)config->stream);
  fprintf(
      log_file,
      ", \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"shared_bytes\": %u, \"attributes\": {",
      config->grid[0], config->grid[1], config->grid[2], config->block[0], config->block[1],
      config->block[2], config->shared_bytes);
  for (uint32_t i = 0; i < config->attribute_count; i++) {
    const uint32_t* value = config->attributes[i].value;
    fprintf(log_file, "%s\"%u\": [%u, %u, %u]", i ? ", " : "", config->attributes[i].id, value[0],
            value[1], value[2]);
  }
  fputs("}, \"params\": [", log_file);
  for (int i = 0; i < function->count; i++) {
    fputs(i ? ", \"" : "\"", log_file);
    for (int byte = 0; byte < function->sizes[i]; byte++)
      fprintf(log_file, "%02x", params[i][byte]);
    fputs("\"", log_file);
  }
  fputs("]", log_file);
  end();
}

int cuLaunchKernelEx(const Config* config, Function* function, unsigned char** params,
                     void** extra) {
  if (!current_context()) return INVALID_CONTEXT;
  if (!function || function->module->context != current_context()) return INVALID_HANDLE;
  if (config->shared_bytes > (uint32_t)function->shared_limit) return INVALID_VALUE;
  if (launch_status && launches_before_failure-- <= 0)
    return note("failed launch", ""), launch_status;
  for (int waited = 0; launch_blocks && waited < 10000;
       waited++) { /* A full queue, for ten seconds at most. */
    launches_blocked = 1;
    usleep(1000);
  }
  launch_count++;
  if (recording) note_launch(config, function, params);
  return 0;
}

int cuGetProcAddress_v2(const char* name, void** address, int version, uint64_t flags, int* found) {
#define ENTRY(function) \
  {                     \
    #function, function \
  }
  static const struct {
    const char* name;
    void* address;
  } table[] = {
      {"cuGetProcAddress", cuGetProcAddress_v2},
      ENTRY(cuInit),
      ENTRY(cuDriverGetVersion),
      ENTRY(cuDeviceGetCount),
      ENTRY(cuDeviceGet),
      ENTRY(cuDeviceGetName),
      ENTRY(cuDeviceGetAttribute),
      ENTRY(cuDevicePrimaryCtxRetain),
      ENTRY(cuCtxGetCurrent),
      ENTRY(cuCtxSetCurrent),
      ENTRY(cuCtxPushCurrent),
      ENTRY(cuCtxPopCurrent),
      ENTRY(cuCtxGetId),
      ENTRY(cuCtxGetDevice),
      ENTRY(cuCtxGetDevResource),
      ENTRY(cuPointerGetAttribute),
      ENTRY(cuModuleLoadData),
      ENTRY(cuModuleUnload),
      ENTRY(cuModuleGetFunction),
      ENTRY(cuFuncLoad),
      ENTRY(cuFuncGetParamInfo),
      ENTRY(cuFuncSetAttribute),
      ENTRY(cuOccupancyMaxActiveClusters),
      ENTRY(cuTensorMapEncodeTiled),
      ENTRY(cuLaunchKernelEx),
  };
  *address = NULL;
  for (size_t i = 0; i < sizeof table / sizeof *table; i++)
    if (!strcmp(name, table[i].name)) *address = table[i].address;
  if (found) *found = !*address;
  return 0;
}

/* ---- DLPack exchange functions, for the arrays of arrays.py ---- */

static __thread uint64_t framework_stream = 0xF00D;
int (*wrapped_borrow)(void*, void*), borrow_count;

void set_framework_stream(uint64_t stream) { framework_stream = stream; }

int give_current_stream(int device_type, int device, uint64_t* stream) {
  return *stream = framework_stream + (uint64_t)device, 0;
}

int give_device_zero(const void* tensor, int32_t* device) { return *device = 0, 0; }

/* torch's own export, with the CPU passed off as CUDA device 0. */
int borrow_as_cuda(void* tensor, int32_t* described) {
  borrow_count++;
  int status = wrapped_borrow(tensor, described);
  if (!status) described[2] = 2, described[3] = 0;
  return status;
}
