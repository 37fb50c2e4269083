// As much of CUDA's driver as Triton's launchers call. It runs nothing, and shows each launch to an observer.

#include <cuda.h>
#include <string.h>

typedef void (*Observer)(const CUlaunchConfig *config, CUfunction function, void **parameters);

Observer observer;
int encodings;
static long modules;

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  if (observer) observer(config, function, parameters);
  return CUDA_SUCCESS;
}

// The descriptor is a digest of all that it was made from.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  cuuint64_t words[16] = {(cuuint64_t)address, type | swizzle << 8 | fill << 16};
  for (int i = 0; i < rank; i++) {
    words[2 + 2 * i] = shape[i] << 16 | box[i];
    words[3 + 2 * i] = i + 1 < rank ? strides[i] : 0;
  }
  memcpy(map, words, sizeof words);
  encodings++;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) { return *module = (CUmodule)++modules, CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
  return *out = (CUfunction)module, CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)1, CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = 13020, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute which, CUdevice device) { return *out = 232448, CUDA_SUCCESS; }
CUresult cuFuncGetAttribute(int *out, CUfunction_attribute which, CUfunction function) { return *out = 1024, CUDA_SUCCESS; }
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute which, CUdeviceptr address) {
  return *(CUdeviceptr *)out = address, CUDA_SUCCESS;
}

// The rest only have to exist. Their assembler names spare them the header's prototypes.
#define SUCCEEDS(name) int stub_##name(void) __asm__(#name); int stub_##name(void) { return CUDA_SUCCESS; }
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamIsCapturing)
