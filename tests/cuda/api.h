// The calls that the test programs make. With STUB defined, this is a library to link them against,
// so that they ask for the symbol versions that programs built with NVIDIA's toolkit ask for.
#include <stddef.h>
#include <stdint.h>

#ifdef STUB
#define API(name, ...) void name(void) {}
#else
#define API(name, ...) int name(__VA_ARGS__);
#endif

typedef struct handle *handle;
typedef struct { unsigned x, y, z; } dim3;
typedef struct { size_t width, height, depth; } extent;
typedef struct { char *address; size_t pitch, width, height; } pitched;
typedef struct { const void *function; dim3 grid, block; unsigned shared; void **each, **extra; } kernel_node;

enum { HOST_TO_HOST, IN, OUT, ON_DEVICE, EITHER_WAY };
enum {
    INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3,
    INVALID_PITCH = 12, UNAVAILABLE = 46, INVALID_DEVICE = 101, INVALID_HANDLE = 400,
    NOT_FOUND = 500, NOT_READY = 600, ILLEGAL_ADDRESS = 700, ALREADY_REGISTERED = 712,
    NOT_PERMITTED = 800, NOT_SUPPORTED = 801, CAPTURE_IMPLICIT = 906,
};

#if !defined STUB || defined RUNTIME
API(cudaGetDeviceCount, int *)
API(cudaSetDevice, int)
API(cudaRuntimeGetVersion, int *)
API(cudaGetDeviceProperties, void *, int)
API(cudaGetDeviceProperties_v2, void *, int)
API(cudaDeviceSynchronize, void)
API(cudaSetDeviceFlags, unsigned)
API(cudaDeviceSetLimit, int, size_t)
API(cudaDeviceReset, void)
API(cudaGetLastError, void)
API(cudaMalloc, void *, size_t)
API(cudaMallocAsync, void *, size_t, handle)
API(cudaFreeAsync, void *, handle)
API(cudaHostAlloc, void *, size_t, unsigned)
API(cudaMallocPitch, void *, size_t *, size_t, size_t)
API(cudaMallocHost, void *, size_t)
API(cudaMallocManaged, void *, size_t, unsigned)
API(cudaHostRegister, void *, size_t, unsigned)
API(cudaHostUnregister, void *)
API(cudaFree, void *)
API(cudaFreeHost, void *)
API(cudaMemGetInfo, size_t *, size_t *)
API(cudaMemcpy, void *, const void *, size_t, int)
API(cudaMemcpyAsync, void *, const void *, size_t, int, handle)
API(cudaMemcpyAsync_ptsz, void *, const void *, size_t, int, handle)
API(cudaMemcpy2D, void *, size_t, const void *, size_t, size_t, size_t, int)
API(cudaMemcpyFromSymbol, void *, const void *, size_t, size_t, int)
API(cudaMemcpyToSymbol, const void *, const void *, size_t, size_t, int)
API(cudaMemset, void *, int, size_t)
API(cudaMemset3D, pitched, int, extent)
API(cudaMemsetAsync, void *, int, size_t, handle)
API(cudaStreamCreate, handle *)
API(cudaStreamCreateWithFlags, handle *, unsigned)
API(cudaStreamAddCallback, handle, void (*)(handle, int, void *), void *, unsigned)
API(cudaStreamDestroy, handle)
API(cudaStreamQuery, handle)
API(cudaStreamSynchronize, handle)
API(cudaStreamSynchronize_ptsz, handle)
API(cudaStreamWaitEvent, handle, handle, unsigned)
API(cudaStreamBeginCapture, handle, int)
API(cudaStreamEndCapture, handle, handle *)
API(cudaLaunchHostFunc, handle, void (*)(void *), void *)
API(cudaEventCreate, handle *)
API(cudaEventRecord, handle, handle)
API(cudaEventQuery, handle)
API(cudaEventSynchronize, handle)
API(cudaEventElapsedTime, float *, handle, handle)
API(cudaGraphDestroy, handle)
API(cudaGraphCreate, handle *, unsigned)
API(cudaGraphAddKernelNode, handle *, handle, const handle *, size_t, const kernel_node *)
API(cudaGraphKernelNodeGetParams, handle, kernel_node *)
API(cudaGraphExecKernelNodeSetParams, handle, handle, const kernel_node *)
API(cudaGraphInstantiate, handle *, handle, unsigned long long)
API(cudaGraphLaunch, handle, handle)
API(cudaLaunchKernel, const void *, dim3, dim3, void **, size_t, handle)
API(__cudaPushCallConfiguration, dim3, dim3, size_t, handle)
API(__cudaPopCallConfiguration, dim3 *, dim3 *, size_t *, handle *)
API(__cudaRegisterFunction, void *, const void *, const char *, const char *)
API(__cudaRegisterVar, void *, const void *, const char *, const char *)
#ifdef STUB
API(__cudaRegisterFatBinary)
#else
void *__cudaRegisterFatBinary(const void *);
#endif
#endif

#if !defined STUB || defined DRIVER
API(cuInit, unsigned)
API(cuCtxCreate_v2, handle *, unsigned, int)
API(cuCtxDestroy_v2, handle)
API(cuCtxGetCurrent, handle *)
API(cuStreamGetCtx, handle, handle *)
API(cuCtxSynchronize, void)
API(cuGetErrorName, int, const char **)
API(cuGetExportTable, void **, const void *)
API(cuGetProcAddress_v2, const char *, void *, int, uint64_t, int *)
API(cuMemAlloc_v2, void *, size_t)
API(cuMemcpyDtoH_v2, void *, const void *, size_t)
API(cuMemcpyDtoH_v2_ptds, void *, const void *, size_t)
API(cuMemsetD16_v2, void *, unsigned short, size_t)
API(cuMemsetD2D32_v2, void *, size_t, unsigned, size_t, size_t)
API(cuLinkCreate_v2, unsigned, int *, void **, handle *)
API(cuLinkAddData_v2, handle, int, const void *, size_t, const char *, unsigned, int *, void **)
API(cuLinkComplete, handle, void *, size_t *)
API(cuLibraryLoadData, handle *, const void *, int *, void **, unsigned, int *, void **, unsigned)
API(cuModuleEnumerateFunctions, handle *, unsigned, handle)
API(cuModuleLoadData, handle *, const void *)
API(cuModuleGetFunction, handle *, handle, const char *)
API(cuLaunchKernel, handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
    handle, void **, void **)
#endif
