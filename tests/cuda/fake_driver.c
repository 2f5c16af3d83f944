// A driver for the box that does each call's work at once, and runs kernels.c's kernels by name.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SUCCEEDS(name) int name() { return 0; }
#define WAITS(name) int name() { return fault; }

static int fault, endless, greetings, running;
static size_t pooled;
static unsigned total;
static struct { char *start; size_t size; } blocks[64] = {{(char *)&total, sizeof total}};
static struct kernel { const char *name; size_t count, params[3][2]; } kernels[] = {
    {"add", 3, {{0, 1}, {8, 8}, {16, 4}}},
    {"greet", 0, {{0}}},
    {"hang", 0, {{0}}},
};

SUCCEEDS(cuInit) SUCCEEDS(cuDeviceGetUuid_v2) SUCCEEDS(cuCtxGetStreamPriorityRange)
SUCCEEDS(cuDevicePrimaryCtxSetFlags_v2) SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuMemHostRegister_v2) SUCCEEDS(cuEventElapsedTime)
SUCCEEDS(cuLaunchHostFunc) SUCCEEDS(cuGraphCreate) SUCCEEDS(cuLinkDestroy)
WAITS(cuEventQuery)
WAITS(cuEventRecordWithFlags) WAITS(cuEventDestroy_v2) WAITS(cuDevicePrimaryCtxReset_v2)

// A kernel counts as running until it has been asked about once, or waited for.
int cuStreamQuery(void) { return running ? running = 0, 600 : fault; }

// Only a wait prints what kernels printed.
int cuStreamSynchronize(void) {
    while (endless) pause();
    running = 0;
    for (; greetings; greetings--) printf("hi\n");
    return fault;
}

int cuCtxSynchronize(void) { return cuStreamSynchronize(); }
int cuMemGetInfo_v2(size_t *free, size_t *all) { return *all = 1 << 30, *free = *all - pooled, fault; }
int cuMemAllocAsync(size_t *address, size_t size) { return *address = 4096, pooled += size, 0; }

int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGetName(char *name) { return strcpy(name, "Fake GPU"), 0; }
int cuDeviceTotalMem_v2(size_t *bytes) { return *bytes = 1 << 30, 0; }
int cuDeviceGetAttribute(int *value) { return *value = 1024, 0; }
int cuDevicePrimaryCtxRetain(void **context) { return *context = &fault, fault; }
int cuEventCreate(void **event) { return *event = &fault, fault; }
int cuMemHostGetDevicePointer_v2(void **device, void *host) { return *device = host, 0; }
int cuMemsetD8Async(void *to, int value, size_t size) { return memset(to, value, size), fault; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size) { return memcpy(to, from, size), fault; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size) { return memcpy(to, from, size), fault; }
int cuModuleLoadDataEx(void **module) { return *module = kernels, fault; }
int cuFuncGetAttribute(int *value, int key) { return *value = key == 0 ? 512 : key == 8 ? 1024 : 0, 0; }
int cuModuleGetFunctionCount(unsigned *count) { return *count = 2, 0; }
int cuModuleEnumerateFunctions(void **all) { return all[0] = kernels, all[1] = kernels + 1, 0; }
int cuFuncGetName(const char **name, struct kernel *kernel) { return *name = kernel->name, 0; }

int cuMemAlloc_v2(void **address, size_t size) {
    static int used = 1;
    blocks[used].size = size;
    *address = blocks[used++].start = calloc(1, size);
    return fault;
}

int cuMemGetAddressRange_v2(void **start, size_t *size, char *address) {
    for (int at = 0; blocks[at].start; at++)
        if ((size_t)(address - blocks[at].start) < blocks[at].size)
            return *start = blocks[at].start, *size = blocks[at].size, 0;
    return 500;
}

int cuStreamWaitValue32_v2(void *stream, _Atomic uint32_t *word, uint32_t value) {
    while (!fault && (int32_t)(*word - value) < 0) usleep(50);
    return 0;
}

// A GPU that has faulted writes no more words, and queueing one does not say so.
int cuStreamWriteValue32_v2(void *stream, _Atomic uint32_t *word, uint32_t value) {
    if (!fault) *word = value;
    return 0;
}

int cuModuleGetGlobal_v2(void **address, size_t *size) { return *address = &total, *size = 4, 0; }

int cuModuleGetFunction(struct kernel **kernel, void *module, const char *name) {
    for (*kernel = kernels; *kernel < kernels + 3; ++*kernel)
        if (!strcmp((*kernel)->name, name)) return 0;
    return 500;
}

int cuFuncGetParamInfo(struct kernel *kernel, size_t index, size_t *offset, size_t *size) {
    if (index >= kernel->count) return 1;
    return *offset = kernel->params[index][0], *size = kernel->params[index][1], 0;
}

int cuLaunchKernel(struct kernel *kernel, int blocks, int gy, int gz, int threads, int by, int bz,
                   int shared, void *stream, void **params) {
    if (threads > 512 || shared > 1024) return 701;
    if (!strcmp(kernel->name, "hang")) return endless = 1, 0;
    if (kernel->count == 0) return greetings++, 0;
    running = 1;
    unsigned *to = *(unsigned **)params[1];
    if (!to || bz == 2) return fault = 700, 0;
    *to += blocks * threads * (*(uint8_t *)params[0] + *(unsigned *)params[2]);
    total += blocks * threads;
    return 0;
}

// The one kernel node, which must be of `add`.
static uint64_t values[3];
static struct node { struct kernel *kernel; int shape[7]; void **each; } node;

int cuGraphAddKernelNode_v2(void **made, void *graph, void *after, size_t count, struct node *given) {
    static void *each[] = {values, values + 1, values + 2};
    for (int at = 0; at < 3; at++) memcpy(each[at], given->each[at], given->kernel->params[at][1]);
    return node = *given, node.each = each, *made = &node, 0;
}

int cuGraphKernelNodeGetParams_v2(struct node *node, struct node *out) { return *out = *node, 0; }

int cuGraphInstantiateWithFlags(void **exec) { return *exec = &node, 0; }
int cuGraphExecKernelNodeSetParams_v2(void *exec, struct node *node, struct node *given) { return given->kernel != node->kernel; }

// The linker gives back its last input, if that is PTX.
static const char *input;
static char *error_log;

int cuLinkCreate_v2(int count, int *keys, char **values) {
    while (count--)
        if (keys[count] == 5) error_log = values[count];
    return 0;
}

int cuLinkAddData_v2(void *link, int kind, const char *data) {
    return input = data, *data == '.' ? 0 : (strcpy(error_log, "not PTX"), 218);
}

int cuLinkComplete(void *link, const char **out, size_t *size) { return *out = input, *size = strlen(input) + 1, 0; }
