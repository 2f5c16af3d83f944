// Calls to fake_maths.c, through the stand-ins.
#include "check.h"
#include "maths.h"

static float *vector(float a, float b) {
    float *device = (float *)on_device(8);
    OK(cudaMemcpy(device, (float[]){a, b}, 8, IN));
    OK(cudaDeviceSynchronize());
    return device;
}

static float first(float *device) {
    float value;
    OK(cudaMemcpy(&value, device, 4, OUT));
    return value;
}

static void blas(void) {
    handle blas;
    float *x = vector(2, 3), *y = vector(10, 20), alpha = 5, sum;
    OK(cublasCreate_v2(&blas));
    OK(cublasSaxpy_v2(blas, 2, &alpha, x, 1, y, 1));
    alpha = 0;
    OK(cublasSdot_v2(blas, 2, x, 1, y, 1, &sum));
    IS(sum, 2 * 20 + 3 * 35);
    double norm[2] = {0, -1};
    OK(cublasDznrm2_v2(blas, 1, x, 1, norm));
    IS(norm[0] == 0.1 && norm[1] == -1, 1);
    OK(cublasSetPointerMode_v2(blas, 1));
    OK(cublasSaxpy_v2(blas, 1, x + 1, x, 1, y, 1));
    IS(first(y), 26);
    IS(cublasSaxpy_v2((handle)x, 1, x, x, 1, y, 1), 7);
    IS(cublasSspr_v2(blas, 0, 1, x, x, 1, y), 15);
    // The library refuses this after the call has returned.
    OK(cublasSaxpy_v2(blas, -1, x, x, 1, y, 1));
    IS(cudaDeviceSynchronize() != 0, 1);
    OK(cudaDeviceSynchronize());
}

// New descriptors that are made alike get the answer that the host remembers.
static void heuristics(void) {
    handle blas, matmul, layout, preference;
    OK(cublasCreate_v2(&blas));
    for (int round = 0, found; round < 6; round++) {
        uint64_t results[12], rows = 100 + round % 2;
        OK(cublasLtMatmulDescCreate(&matmul, 68, 0));
        OK(cublasLtMatrixLayoutCreate(&layout, 0, rows, 1, rows));
        OK(cublasLtMatmulPreferenceCreate(&preference));
        OK(cublasLtMatmulAlgoGetHeuristic(blas, matmul, layout, layout, layout, layout, preference, 1, results, &found));
        IS(results[0], rows);
        IS(results[1], 1 + round % 2);
    }
}

static void dnn(void) {
    handle dnn, tensor, plan, pack;
    float *x = vector(2, 3), *y = vector(0, 0), step;
    int64_t count, size;
    OK(cudnnCreate(&dnn));
    OK(cudnnCreateTensorDescriptor(&tensor));
    OK(cudnnBatchNormalizationForwardInference(dnn, 0, &(float){10}, &(float){100}, tensor, x, tensor, y, tensor, x, x, x, x + 1, 4000));
    IS(first(y), 4320);

    OK(cudnnBackendCreateDescriptor(PLAN, &plan));
    IS(cudnnBackendFinalize(plan), 2000);
    IS(cudnnBackendSetAttribute(plan, 1, TYPE_INT64, 1, &(int64_t){0}), 3000);
    OK(cudnnBackendSetAttribute(plan, PLAN_HANDLE, TYPE_HANDLE, 1, &dnn));
    OK(cudnnBackendFinalize(plan));
    OK(cudnnBackendGetAttribute(plan, PLAN_WORKSPACE, TYPE_INT64, 100, &count, &size));
    IS(count * size, 1ll << 40);
    for (int round = 1; round <= 50; round++) {
        OK(cudnnBackendCreateDescriptor(VARIANT_PACK, &pack));
        OK(cudnnBackendSetAttribute(pack, DATA_POINTERS, TYPE_POINTER, 2, (void *[]){y, &step}));
        OK(cudnnBackendFinalize(pack));
        step = round;
        OK(cudnnBackendExecute(dnn, plan, pack));
    }
    IS(first(y), 4320 + 50 * 51 / 2);
}

// No bias, one that moves by 512 bytes, and one that is less well aligned.
static void biases(void) {
    handle blas, matmul, layout, preference;
    char *bias = on_device(4096);
    OK(cublasCreate_v2(&blas));
    OK(cublasLtMatrixLayoutCreate(&layout, 0, 1, 1, 1));
    OK(cublasLtMatmulPreferenceCreate(&preference));
    for (int round = 0, found; round < 5; round++) {
        uint64_t results[12];
        OK(cublasLtMatmulDescCreate(&matmul, 68, 0));
        OK(cublasLtMatmulDescSetAttribute(matmul, MATMUL_BIAS, (char *[]){0, bias, bias + 512, bias + 4, bias + 1024} + round, 8));
        OK(cublasLtMatmulAlgoGetHeuristic(blas, matmul, layout, layout, layout, layout, preference, 1, results, &found));
        IS(results[1], ((int[]){1, 2, 2, 3, 2})[round]);
    }
}

// As PyTorch does it: new descriptors in every step, and nulls for what it does not want.
static void recurrent(void) {
    handle dnn, dropout, rnn, data, tensor;
    float *weights = vector(0, 0), *matrix, *y = vector(0, 0), zero = 0;
    size_t size;
    OK(cudnnCreate(&dnn));
    for (int step = 0; step < 6; step++) {
        int gate = step % 2, type, rank, sizes[3], strides[3];
        OK(cudnnCreateDropoutDescriptor(&dropout));
        OK(cudnnSetDropoutDescriptor(dropout, dnn, 0.25, 0, 0, 0));
        OK(cudnnCreateRNNDescriptor(&rnn));
        OK(cudnnSetRNNDescriptor_v8(rnn, 0, 2, 2, 0, 0, 0, 0, 0, 16, 32, 32, 1, dropout, 1));
        OK(cudnnCreateTensorDescriptor(&tensor));
        OK(cudnnGetRNNWeightParams(dnn, rnn, 0, 8, weights, gate, tensor, &matrix, 0, 0));
        OK(cudnnSetTensorNdDescriptor(tensor, 0, 3, (int[]){1, 1, 1}, (int[]){1, 1, 1}));
        for (int again = 0; again < 100; again++) {
            matrix = 0;
            OK(cudnnGetRNNWeightParams(dnn, rnn, 0, 8, weights, gate, tensor, &matrix, 0, 0));
        }
        OK(cudnnGetTensorNdDescriptor(tensor, 3, &type, &rank, sizes, strides));
        IS(matrix - weights, gate);
        IS(sizes[0], 32 + gate);
        // The box's descriptor was filled too.
        OK(cudnnBatchNormalizationForwardInference(dnn, 0, &zero, &zero, tensor, weights, tensor, y, tensor, y, y, y, y, 0));
        IS(first(y), 32 + gate);

        OK(cudnnCreateRNNDataDescriptor(&data));
        OK(cudnnGetRNNTempSpaceSizes(dnn, rnn, 0, data, &size, 0));
        IS(size, 25);
        OK(cudnnSetDropoutDescriptor(dropout, dnn, 0.5, 0, 0, 0));
        OK(cudnnGetRNNTempSpaceSizes(dnn, rnn, 0, data, &size, 0));
        IS(size, 50);
    }
}

// A CTC loss whose labels are in host memory.
static void labels(void) {
    handle dnn, tensor, loss;
    int labels[] = {1, 2, 3, 4, 5}, lengths[] = {2, 3}, inputs[] = {10, 100};
    float *cost = vector(0, 0);
    size_t size;
    OK(cudnnCreate(&dnn));
    OK(cudnnCreateCTCLossDescriptor(&loss));
    OK(cudnnCreateTensorDescriptor(&tensor));
    OK(cudnnSetTensorNdDescriptor(tensor, 0, 3, (int[]){100, 2, 6}, (int[]){12, 6, 1}));
    OK(cudnnGetCTCLossWorkspaceSize(dnn, tensor, tensor, labels, lengths, inputs, 0, loss, &size));
    IS(size, 1230);
    OK(cudnnCTCLoss(dnn, tensor, cost, labels, lengths, inputs, cost, tensor, cost, 0, loss, 0, 4));
    IS(first(cost), 1234);
    IS(cudnnCTCLoss(dnn, tensor, cost, labels, (int[]){2, -1}, inputs, cost, tensor, cost, 0, loss, 0, 4), 2000);
}

#define FAILS_LATER(call) do { OK(call); IS(cudaDeviceSynchronize(), INVALID_VALUE); } while (0)

// Factors that are not where the pointer mode says, and attributes that point into the program.
static void misplaced(void) {
    handle blas, matmul, layout, plan;
    float *x = vector(2, 3), *y = vector(10, 20), host = 5;
    OK(cublasCreate_v2(&blas));
    FAILS_LATER(cublasSaxpy_v2(blas, 1, x, x, 1, y, 1));
    OK(cublasSetPointerMode_v2(blas, 1));
    FAILS_LATER(cublasSaxpy_v2(blas, 1, &host, x, 1, y, 1));
    IS(cublasSdot_v2(blas, 1, x, 1, y, 1, &host), 7);
    IS(first(y), 10);

    OK(cublasLtMatmulDescCreate(&matmul, 68, 0));
    OK(cublasLtMatrixLayoutCreate(&layout, 0, 1, 1, 1));
    OK(cublasLtMatmulDescSetAttribute(matmul, MATMUL_POINTER_MODE, &(int){4}, 4));
    FAILS_LATER(cublasLtMatmul(blas, matmul, x, x, layout, x, layout, x, y, layout, y, layout, 0, 0, 0, 0));
    FAILS_LATER(cublasLtMatmul(blas, matmul, &host, x, layout, x, layout, &host, y, layout, y, layout, 0, 0, 0, 0));
    OK(cublasLtMatmul(blas, matmul, x + 1, x, layout, x, layout, &host, y, layout, y, layout, 0, 0, 0, 0));
    IS(first(y), 3 * 2 * 2 + 5 * 10);

    OK(cublasLtMatmulDescSetAttribute(matmul, MATMUL_EMULATION, &(void *){&host}, 8));
    IS(cudaDeviceSynchronize(), NOT_SUPPORTED);
    OK(cudnnBackendCreateDescriptor(PLAN, &plan));
    IS(cudnnBackendSetAttribute(plan, OVERRIDE_SHAPES, TYPE_POINTER, 1, &(void *){&host}), 3000);
    OK(cudnnBackendSetAttribute(plan, OVERRIDE_SHAPES, TYPE_POINTER, 1, &(void *){0}));
}

static void gauges(void) {
    handle gpu, same;
    char text[96];
    unsigned rates[3] = {0, 0, 7};
    OK(nvmlDeviceGetHandleByIndex_v2(0, &gpu));
    OK(nvmlDeviceGetUUID(gpu, text, sizeof text));
    OK(nvmlDeviceGetHandleByUUID(text, &same));
    IS(nvmlDeviceGetHandleByUUID("GPU-other", &same), 6);
    OK(nvmlDeviceGetUtilizationRates(gpu, rates));
    OK(nvmlDeviceGetUtilizationRates(same, rates));
    IS(memcmp(rates, (unsigned[]){2, 50, 7}, sizeof rates), 0);
    OK(nvmlDeviceGetClockInfo(gpu, 1, rates));
    IS(rates[0], 1001);
    IS(nvmlDeviceGetClockInfo(gpu, 9, rates), 2);
    OK(nvmlSystemGetDriverVersion(text, sizeof text));
    IS(strcmp(text, "580.1"), 0);
}

static void idle(void) { OK(cudaDeviceSynchronize()); }

// As `accelerate launch` does.
static void launcher(void) {
    int count;
    OK(cudaGetDeviceCount(&count));
    IS(count, 1);
    OK(system("./maths blas"));
}

static void no_library(void) {
    handle dnn;
    IS(cudnnCreate(&dnn), 1001);
}

MAIN(CASE(blas), CASE(heuristics), CASE(dnn), CASE(biases), CASE(recurrent), CASE(labels),
     CASE(misplaced), CASE(gauges), CASE(idle), CASE(launcher), CASE(no_library))
