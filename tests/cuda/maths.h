// The maths libraries' calls that the tests make. See api.h for STUB.
#ifndef API
#include "api.h"
#endif

enum { TYPE_HANDLE = 0, TYPE_INT64 = 3, TYPE_POINTER = 6 };
enum { PLAN = 5, VARIANT_PACK = 16, PLAN_HANDLE = 400, PLAN_WORKSPACE = 402, DATA_POINTERS = 1001 };
enum { OVERRIDE_SHAPES = 1011, MATMUL_POINTER_MODE = 2, MATMUL_BIAS = 8, MATMUL_EMULATION = 38 };

#if !defined STUB || defined BLAS
API(cublasCreate_v2, handle *)
API(cublasSetPointerMode_v2, handle, int)
API(cublasSaxpy_v2, handle, int, const float *, const float *, int, float *, int)
API(cublasSdot_v2, handle, int, const float *, int, const float *, int, float *)
API(cublasDznrm2_v2, handle, int, const void *, int, double *)
API(cublasSspr_v2, handle, int, int, const float *, const float *, int, float *)
API(cublasLtMatmulDescSetAttribute, handle, int, const void *, size_t)
API(cublasLtMatmul, handle, handle, const float *, const float *, handle, const float *, handle,
    const float *, const float *, handle, float *, handle, const void *, void *, size_t, handle)
API(cublasLtMatmulDescCreate, handle *, int, int)
API(cublasLtMatmulPreferenceCreate, handle *)
API(cublasLtMatrixLayoutCreate, handle *, int, uint64_t, uint64_t, int64_t)
API(cublasLtMatmulAlgoGetHeuristic, handle, handle, handle, handle, handle, handle, handle, int,
    uint64_t *, int *)
#endif

#if !defined STUB || defined DNN
API(cudnnCreate, handle *)
API(cudnnCreateTensorDescriptor, handle *)
API(cudnnBatchNormalizationForwardInference, handle, int, const float *, const float *, handle,
    const float *, handle, float *, handle, const float *, const float *, const float *,
    const float *, double)
API(cudnnBackendCreateDescriptor, int, handle *)
API(cudnnBackendSetAttribute, handle, int, int, int64_t, const void *)
API(cudnnBackendGetAttribute, handle, int, int, int64_t, int64_t *, void *)
API(cudnnBackendFinalize, handle)
API(cudnnBackendExecute, handle, handle, handle)
API(cudnnSetTensorNdDescriptor, handle, int, int, const int *, const int *)
API(cudnnGetTensorNdDescriptor, handle, int, int *, int *, int *, int *)
API(cudnnCreateDropoutDescriptor, handle *)
API(cudnnSetDropoutDescriptor, handle, handle, float, void *, size_t, uint64_t)
API(cudnnCreateRNNDescriptor, handle *)
API(cudnnSetRNNDescriptor_v8, handle, int, int, int, int, int, int, int, int, int, int, int, int,
    handle, unsigned)
API(cudnnCreateRNNDataDescriptor, handle *)
API(cudnnGetRNNTempSpaceSizes, handle, handle, int, handle, size_t *, size_t *)
API(cudnnGetRNNWeightParams, handle, handle, int, size_t, float *, int, handle, float **, handle,
    float **)
API(cudnnCreateCTCLossDescriptor, handle *)
API(cudnnGetCTCLossWorkspaceSize, handle, handle, handle, const int *, const int *, const int *, int,
    handle, size_t *)
API(cudnnCTCLoss, handle, handle, const float *, const int *, const int *, const int *, float *,
    handle, float *, int, handle, void *, size_t)
#endif

#if !defined STUB || defined NVML
API(nvmlDeviceGetHandleByIndex_v2, unsigned, handle *)
API(nvmlDeviceGetHandleByUUID, const char *, handle *)
API(nvmlDeviceGetUUID, handle, char *, unsigned)
API(nvmlDeviceGetUtilizationRates, handle, unsigned *)
API(nvmlDeviceGetClockInfo, handle, int, unsigned *)
API(nvmlSystemGetDriverVersion, char *, unsigned)
#endif
