// cuBLAS, cuBLASLt, cuDNN and NVML for a box with the CPU executor, whose device memory is its own.
#include <stdlib.h>
#include <string.h>

#include "maths.h"

struct handle {
    int pointer_mode, sizes[3];
    uint64_t rows;
    handle dnn, dropout;
    float share, *pointers[2];
};

static int make(handle *made) { return *made = calloc(1, sizeof **made), 0; }

size_t cublasLtGetVersion(void) { return 130100; }
size_t cudnnGetVersion(void) { return 90100; }
int cublasGetProperty(int property, int *value) { return *value = (int[]){13, 1, 0}[property], 0; }
int cublasCreate_v2(handle *blas) { return make(blas); }
int cublasSetPointerMode_v2(handle blas, int mode) { return blas->pointer_mode = mode, 0; }
int cublasGetPointerMode_v2(handle blas, int *mode) { return *mode = blas->pointer_mode, 0; }

int cublasSaxpy_v2(handle blas, int n, const float *alpha, const float *x, int dx, float *y, int dy) {
    for (int at = 0; at < n; at++) y[at * dy] += *alpha * x[at * dx];
    return n < 0 ? 7 : 0;
}

int cublasSdot_v2(handle blas, int n, const float *x, int dx, const float *y, int dy, float *sum) {
    for (*sum = 0; n--;) *sum += x[n * dx] * y[n * dy];
    return 0;
}

int cublasDznrm2_v2(handle blas, int n, const void *x, int dx, double *norm) { return *norm = 0.1 * n, 0; }

int cublasLtMatmulDescSetAttribute(handle matmul, int name, const void *value, size_t size) {
    if (name == MATMUL_POINTER_MODE) matmul->pointer_mode = *(int *)value;
    return 0;
}

int cublasLtMatmulDescGetAttribute(handle matmul, int name, int *mode) { return *mode = matmul->pointer_mode, 0; }

int cublasLtMatmul(handle lt, handle matmul, const float *alpha, const float *a, handle a_layout,
                   const float *b, handle b_layout, const float *beta, const float *c, handle c_layout,
                   float *d, handle d_layout, const void *algorithm, void *space, size_t size, handle stream) {
    return *d = *alpha * *a * *b + *beta * *c, 0;
}

int cublasLtMatmulDescCreate(handle *matmul, int compute, int scale) { return make(matmul); }
int cublasLtMatmulPreferenceCreate(handle *preference) { return make(preference); }

int cublasLtMatrixLayoutCreate(handle *layout, int type, uint64_t rows, uint64_t columns, int64_t ld) {
    return make(layout), (*layout)->rows = rows, 0;
}

// The answer says what was asked, and how many questions have reached the library.
int cublasLtMatmulAlgoGetHeuristic(handle lt, handle matmul, handle a, handle b, handle c, handle d,
                                   handle preference, int wanted, uint64_t *results, int *found) {
    static uint64_t asked;
    return results[0] = a->rows, results[1] = ++asked, *found = 1, 0;
}

int cudnnCreate(handle *dnn) { return make(dnn); }
int cudnnCreateTensorDescriptor(handle *tensor) { return make(tensor); }
int cudnnBackendCreateDescriptor(int kind, handle *descriptor) { return make(descriptor); }

// Its arguments fill the integer registers, the stack and a floating-point register.
int cudnnBatchNormalizationForwardInference(
    handle dnn, int mode, const float *alpha, const float *beta, handle x_tensor, const float *x,
    handle y_tensor, float *y, handle scales, const float *scale, const float *bias,
    const float *mean, const float *variance, double epsilon) {
    return *y = *alpha * *x + *beta * *variance + epsilon + x_tensor->sizes[0], 0;
}

int cudnnBackendSetAttribute(handle descriptor, int name, int type, int64_t count, const void *values) {
    if (name == PLAN_HANDLE) descriptor->dnn = *(handle *)values;
    else if (name == DATA_POINTERS) memcpy(descriptor->pointers, values, 8 * count);
    else if (name != OVERRIDE_SHAPES) return 3000;
    return 0;
}

int cudnnBackendGetAttribute(handle descriptor, int name, int type, int64_t room, int64_t *count, void *values) {
    return *count = 1, *(int64_t *)values = 1ll << 40, 0;
}

int cudnnBackendFinalize(handle descriptor) { return descriptor->dnn || *descriptor->pointers ? 0 : 2000; }

// Adds a value that is passed by value to one on the device.
int cudnnBackendExecute(handle dnn, handle plan, handle pack) {
    return *pack->pointers[0] += *pack->pointers[1], plan->dnn == dnn ? 0 : 2000;
}

int cudnnCreateDropoutDescriptor(handle *dropout) { return make(dropout); }
int cudnnCreateRNNDescriptor(handle *rnn) { return make(rnn); }
int cudnnCreateRNNDataDescriptor(handle *data) { return make(data); }
int cudnnCreateCTCLossDescriptor(handle *loss) { return make(loss); }

int cudnnSetTensorNdDescriptor(handle tensor, int type, int rank, const int *sizes, const int *strides) {
    return memcpy(tensor->sizes, sizes, 12), 0;
}

int cudnnGetTensorNdDescriptor(handle tensor, int room, int *type, int *rank, int *sizes, int *strides) {
    return *rank = 3, memcpy(sizes, tensor->sizes, 12), 0;
}

int cudnnSetDropoutDescriptor(handle dropout, handle dnn, float share, void *states, size_t size, uint64_t seed) {
    return dropout->share = share, 0;
}

int cudnnSetRNNDescriptor_v8(handle rnn, int algorithm, int cell, int bias, int direction, int input,
                             int type, int precision, int math, int inputs, int hidden, int projection,
                             int layers, handle dropout, unsigned flags) {
    return rnn->rows = hidden, rnn->dropout = dropout, 0;
}

int cudnnGetRNNTempSpaceSizes(handle dnn, handle rnn, int mode, handle x, size_t *work, size_t *reserve) {
    return *work = 100 * rnn->dropout->share, reserve ? 2000 : 0;
}

int cudnnGetRNNWeightParams(handle dnn, handle rnn, int layer, size_t size, float *weights, int gate,
                            handle tensor, float **matrix, handle bias_tensor, float **bias) {
    return tensor->sizes[0] = rnn->rows + gate, *matrix = weights + gate, bias_tensor || bias ? 2000 : 0;
}

// Each label of each sample counts, by that sample's input length.
int cudnnGetCTCLossWorkspaceSize(handle dnn, handle tensor, handle gradients, const int *labels,
                                 const int *lengths, const int *inputs, int algorithm, handle loss, size_t *size) {
    *size = 0;
    for (int sample = 0; sample < tensor->sizes[1]; sample++)
        for (int at = 0; at < lengths[sample]; at++) *size += *labels++ * inputs[sample];
    return 0;
}

int cudnnCTCLoss(handle dnn, handle tensor, const float *x, const int *labels, const int *lengths,
                 const int *inputs, float *costs, handle gradients_tensor, float *gradients,
                 int algorithm, handle loss, void *space, size_t size) {
    size_t sum;
    cudnnGetCTCLossWorkspaceSize(dnn, tensor, gradients_tensor, labels, lengths, inputs, algorithm, loss, &sum);
    return *costs = sum + size, 0;
}

int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, handle *gpu) { return strncmp(uuid, "GPU-", 4) ? 6 : make(gpu); }
int nvmlDeviceGetUtilizationRates(handle gpu, unsigned *rates) { return rates[0] = ++gpu->rows, rates[1] = 50, 0; }
int nvmlDeviceGetClockInfo(handle gpu, int clock, unsigned *rate) { return *rate = 1000 + clock, clock > 3 ? 2 : 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned room) { return strncpy(text, "580.1", room), 0; }
