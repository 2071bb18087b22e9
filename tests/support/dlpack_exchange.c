/* DLPack exchange functions, for the arrays of arrays.py. */
#include <stdint.h>

static __thread uint64_t framework_stream = 0xF00D;
int (*wrapped_borrow)(void *, void *), borrow_count;

void set_framework_stream(uint64_t stream) { framework_stream = stream; }

int give_current_stream(int device_type, int device, uint64_t *stream) {
  return *stream = framework_stream + (uint64_t)device, 0;
}

int give_device_zero(const void *tensor, int32_t *device) { return *device = 0, 0; }

/* torch's own export, with the CPU passed off as CUDA device 0. */
int borrow_as_cuda(void *tensor, int32_t *described) {
  borrow_count++;
  int status = wrapped_borrow(tensor, described);
  if (!status) described[2] = 2, described[3] = 0;
  return status;
}
