// A mock libcuda.so.1. It runs no kernel, and describes each launch to `launch_callback` as text.
#define _GNU_SOURCE
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

typedef struct {
  char name[256];
  size_t num_parameters, sizes[256];
} Kernel;

void (*launch_callback)(const char *description);

// Reads the parameter sizes from the cubin's EIATTR_KPARAM_INFO records.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  Kernel *kernel = calloc(1, sizeof(Kernel));
  const char *record = image, *end = record + ((const Elf64_Ehdr *)image)->e_shoff;
  for (; (record = memmem(record, end - record, "\x04\x17\x0c\0\0\0\0\0", 8)); record += 16) {
    size_t index = *(const uint16_t *)(record + 8);
    kernel->sizes[index] = *(const uint32_t *)(record + 12) >> 18;
    if (index >= kernel->num_parameters) kernel->num_parameters = index + 1;
  }
  *module = (CUmodule)kernel;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  snprintf(((Kernel *)module)->name, 256, "%s", name);
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
  if (index >= ((Kernel *)function)->num_parameters) return CUDA_ERROR_INVALID_VALUE;
  *size = ((Kernel *)function)->sizes[index];
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  if (!config->gridDimX || !config->gridDimY || !config->gridDimZ) return CUDA_ERROR_INVALID_VALUE;
  if (!launch_callback) return CUDA_SUCCESS;
  Kernel *kernel = (Kernel *)function;
  char text[8192], *end = text;
  end += sprintf(end, "%s@%p grid=%u,%u,%u block=%u,%u,%u shared=%u stream=%p attributes=%u", kernel->name, function,
                 config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX, config->blockDimY,
                 config->blockDimZ, config->sharedMemBytes, config->hStream, config->numAttrs);
  for (size_t index = 0; index < kernel->num_parameters; index++) {
    unsigned long long value = 0;
    memcpy(&value, parameters[index], kernel->sizes[index] < 8 ? kernel->sizes[index] : 8);
    end += sprintf(end, " %llu", value);
  }
  launch_callback(text);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  memcpy(map, &address, sizeof(address));
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *result, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)result = pointer;
  return CUDA_SUCCESS;
}

#define DEFINE_QUERY(signature, value) CUresult signature { *result = value; return CUDA_SUCCESS; }
DEFINE_QUERY(cuDriverGetVersion(int *result), 12080)
DEFINE_QUERY(cuDeviceGet(CUdevice *result, int index), 0)
DEFINE_QUERY(cuDeviceGetAttribute(int *result, CUdevice_attribute attribute, CUdevice device), 227 * 1024)
DEFINE_QUERY(cuFuncGetAttribute(int *result, CUfunction_attribute attribute, CUfunction function), 1024)
DEFINE_QUERY(cuCtxGetDevice(CUdevice *result), 0)
DEFINE_QUERY(cuCtxGetCurrent(CUcontext *result), (CUcontext)1)
DEFINE_QUERY(cuCtxPopCurrent(CUcontext *result), (CUcontext)1)
DEFINE_QUERY(cuDevicePrimaryCtxRetain(CUcontext *result, CUdevice device), (CUcontext)1)

#define DEFINE_NO_OP(signature) CUresult signature { return CUDA_SUCCESS; }
DEFINE_NO_OP(cuInit(unsigned flags))
DEFINE_NO_OP(cuCtxPushCurrent(CUcontext context))
DEFINE_NO_OP(cuCtxSetCurrent(CUcontext context))
DEFINE_NO_OP(cuCtxGetLimit(size_t *result, CUlimit limit))
DEFINE_NO_OP(cuCtxSetLimit(CUlimit limit, size_t value))
DEFINE_NO_OP(cuModuleUnload(CUmodule module))
DEFINE_NO_OP(cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value))
DEFINE_NO_OP(cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config))
DEFINE_NO_OP(cuMemsetD32Async(CUdeviceptr pointer, unsigned value, size_t count, CUstream stream))
DEFINE_NO_OP(cuGetErrorName(CUresult error, const char **result))
DEFINE_NO_OP(cuGetErrorString(CUresult error, const char **result))
