// All that needs no kernel.
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { MB = 1 << 20 };

static void properties(void) {
    int count, version;
    union { char name[256]; int words[300]; } all;
    OK(cudaGetDeviceCount(&count));
    IS(count, 1);
    IS(cudaSetDevice(1), INVALID_DEVICE);
    OK(cudaRuntimeGetVersion(&version));
    IS(version / 1000, MAJOR);
    memset(&all, 0xff, sizeof all);
#if MAJOR == 12
    OK(cudaGetDeviceProperties_v2(&all, 0));
#else
    OK(cudaGetDeviceProperties(&all, 0));
#endif
    int size = (MAJOR == 12 ? 1032 : 1008) / 4, warp = 308 / 4;
    IS(all.words[warp], 32);
    IS(all.words[size], -1);
    puts(all.name);
}

// Sizes on both sides of each change of method, and one that laps the box's slots.
static void copies(void) {
    size_t sizes[] = {1, 4096, 4097, 65536, 65537, MB + 3, 17 * MB + 1}, most = 17 * MB + 8;
    char *first = on_device(most), *second = on_device(most), *back = malloc(most);
    char *sources[] = {malloc(most), pinned(most), malloc(most)};
    OK(cudaHostRegister(sources[2], most, 0));
    IS(cudaHostRegister(sources[2], most, 0), ALREADY_REGISTERED);
    for (int kind = 0; kind < 3; kind++) {
        for (int index = 0; index < (kind == 2 ? 6 : 7); index++) {
            size_t size = sizes[index];
            char *source = sources[kind] + kind;
            scramble(source, size);
            back[size] = 42;
            OK(cudaMemcpy(first + 1, source, size, kind ? EITHER_WAY : IN));
            OK(cudaMemcpy(second, first + 1, size, kind ? EITHER_WAY : ON_DEVICE));
            OK(cudaMemcpy(back, second, size, kind ? EITHER_WAY : OUT));
            OK(memcmp(back, source, size));
            IS(back[size], 42);
        }
    }
    OK(cudaHostUnregister(sources[2]));
    OK(cudaFreeHost(sources[1]));
    OK(cudaFree(first));
}

static void rows(void) {
    enum { WIDTH = 1001, HEIGHT = 300, PITCH = 1200 };
    static char source[HEIGHT][PITCH], back[HEIGHT][WIDTH + 1];
    char *device;
    size_t pitch;
    scramble(source, sizeof source);
    OK(cudaMallocPitch(&device, &pitch, WIDTH, HEIGHT));
    OK(cudaMemcpy2D(device, pitch, source, PITCH, WIDTH, HEIGHT, IN));
    OK(cuMemsetD2D32_v2(device + 4, pitch, 0x04030201, 2, HEIGHT));
    OK(cuMemsetD16_v2(device + 20, 0x0605, 1));
    OK(cudaMemcpy2D(back, WIDTH + 1, device, pitch, WIDTH, HEIGHT, OUT));
    memcpy(source[0] + 20, "\5\6", 2);
    for (int row = 0; row < HEIGHT; row++) {
        memcpy(source[row] + 4, "\1\2\3\4\1\2\3\4", 8);
        OK(memcmp(back[row], source[row], WIDTH));
        IS(back[row][WIDTH], 0);
    }
    IS(cudaMemcpy2D(back, 8, device, pitch, 9, 2, OUT), INVALID_PITCH);
}

static void slices(void) {
    static char host[4][5][6];
    pitched device = {on_device(sizeof host), 6, 6, 5};
    OK(cudaMemset3D(device, 1, (extent){6, 5, 4}));
    OK(cudaMemset3D(device, 2, (extent){3, 2, 3}));
    OK(cudaMemcpy(host, device.address, sizeof host, OUT));
    for (int at = 0; at < 120; at++) IS(host[at / 30][at / 6 % 5][at % 6], 1 + (at < 90 && at % 30 < 12 && at % 6 < 3));
}

static void count_launch(void *launches) { ++*(int *)launches; }

static void graph(void) {
    handle stream = new_stream(), graph, instance;
    char *host = pinned(4 * MB), *device = on_device(2 * MB);
    int launches = 0;
    OK(cudaStreamBeginCapture(stream, 0));
    OK(cudaMemcpyAsync(device, host, 2 * MB, IN, stream));
    OK(cudaMemsetAsync(device, 9, 1, stream));
    OK(cudaMemcpyAsync(host + 2 * MB, device, 2 * MB, OUT, stream));
    OK(cudaLaunchHostFunc(stream, count_launch, &launches));
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&instance, graph, 0));
    for (int round = 0; round < 3; round++) {
        IS(launches, round);
        scramble(host, 2 * MB);
        OK(cudaGraphLaunch(instance, stream));
        OK(cudaStreamSynchronize(stream));
        IS(host[2 * MB], 9);
        OK(memcmp(host + 2 * MB + 1, host + 1, 2 * MB - 1));
    }
}

static void *copy_on_own_stream(void *unused) {
    char *host = pinned(200000), *device = on_device(100000);
    for (int round = 0; round < 20; round++) {
        scramble(host, 100000);
        OK(cudaMemcpyAsync_ptsz(device, host, 100000, IN, 0));
        OK(cudaMemcpyAsync_ptsz(host + 100000, device, 100000, OUT, 0));
        OK(cudaStreamSynchronize_ptsz(0));
        OK(memcmp(host, host + 100000, 100000));
    }
    return unused;
}

static void threads(void) {
    pthread_t all[4];
    for (int at = 0; at < 4; at++) OK(pthread_create(&all[at], 0, copy_on_own_stream, 0));
    for (int at = 0; at < 4; at++) OK(pthread_join(all[at], 0));
}

// As in CUDA, a child cannot use its parent's context. Its exit must not end it either.
static void forks(void) {
    char *device = on_device(1), byte = 0, *more;
    OK(cudaMemset(device, 5, 1));
    fflush(stdout);
    if (fork() == 0) exit(cudaMalloc(&more, 1));
    int status;
    wait(&status);
    IS(status, NOT_INITIALIZED << 8);
    OK(cudaMemcpy(&byte, device, 1, OUT));
    IS(byte, 5);
}

static void mistakes(void) {
    static char host[2 * MB];
    char *device = on_device(MB), *huge;
    handle stream = new_stream();
    IS(cudaMalloc(&huge, 1ull << 50), OUT_OF_MEMORY);
    IS(cudaGetLastError(), OUT_OF_MEMORY);
    OK(cudaGetLastError());
    IS(cudaMemcpy(device, host, 2 * MB, IN), INVALID_VALUE);
    IS(cudaMemcpy(host, device + MB - 1, 2, OUT), INVALID_VALUE);
    IS(cudaMemcpy(host, (char *)4096, 16, OUT), INVALID_VALUE);
    IS(cudaMemcpy(0, device, 16, OUT), INVALID_VALUE);
    IS(cudaMemset(device, 0, SIZE_MAX), INVALID_VALUE);
    IS(cudaFree(device + 1), INVALID_VALUE);
    IS(cudaHostAlloc(&huge, 8, 0x80), INVALID_VALUE);
    IS(cudaHostRegister(host, 8, 0x80), INVALID_VALUE);
    IS(cudaSetDeviceFlags(3), INVALID_VALUE);
    OK(cudaStreamDestroy(stream));
    IS(cudaFreeAsync(device, stream), INVALID_HANDLE);
    IS(cudaStreamSynchronize(stream), INVALID_HANDLE);
    IS(cudaEventRecord((handle)host, 0), INVALID_HANDLE);
    OK(cudaFree(device));
    IS(cudaFree(device), INVALID_VALUE);
    OK(cudaDeviceSynchronize());
}

static void reset(void) {
    static char host[4096];
    char *device = on_device(1);
    OK(cudaHostRegister(host, sizeof host, 0));
    OK(cudaDeviceReset());
    OK(cudaHostRegister(host, sizeof host, 0));
    IS(cudaFree(device), INVALID_VALUE);
}

static void driver(void) {
    handle context, current;
    const char *name;
    char *device;
    void *function;
    int why;
    OK(cuInit(0));
    handle stream = new_stream();
    OK(cuCtxCreate_v2(&context, 0, 0));
    OK(cuStreamGetCtx(stream, &current));
    IS(current == context, 0);
    OK(cuCtxGetCurrent(&current));
    IS(current == context, 1);
    OK(cuMemAlloc_v2(&device, 8));
    OK(cuGetProcAddress_v2("cuMemcpyDtoH", &function, 12000, 2, &why));
    IS(function == (void *)cuMemcpyDtoH_v2_ptds, 1);
    OK(cuGetProcAddress_v2("cuNoSuchThing", &function, 12000, 0, &why));
    IS(function == 0 && why == 1, 1);
    OK(cuGetProcAddress_v2("cudaMalloc", &function, 12000, 0, &why));
    IS(function == 0, 1);
    OK(cuGetErrorName(ILLEGAL_ADDRESS, &name));
    OK(strcmp(name, "CUDA_ERROR_ILLEGAL_ADDRESS"));
    OK(cuCtxDestroy_v2(context));
    IS(cuCtxDestroy_v2(context), 201);
}

static void refusals(void) {
    handle module, kernel;
    void *memory;
    for (int twice = 0; twice < 2; twice++) IS(cudaMallocManaged(&memory, 8, 1), NOT_SUPPORTED);
    IS(cudaDeviceSetLimit(0, 4096), NOT_SUPPORTED);
    IS(cuGetExportTable(&memory, "0123456789abcdef"), NOT_SUPPORTED);
    OK(cuModuleLoadData(&module, ".version 7.0"));
    OK(cuModuleGetFunction(&kernel, module, "kernel"));
    IS(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0), NOT_SUPPORTED);
}

// Says how much is free, leaves its mark on all that it then takes, and checks for an earlier one.
static void tenant(void) {
    static char host[MB];
    size_t free, total;
    OK(cudaMemGetInfo(&free, &total));
    char *device = on_device(MB);
    OK(cudaMemcpy(host, device, MB, OUT));
    IS(memchr(host, 0x5a, MB) != 0, 0);
    OK(cudaMemset(device, 0x5a, MB));
    OK(cudaDeviceSynchronize());
    printf("%zu\n", free);
    fflush(stdout);
}

// A child that lives until the end of its input.
static void leaves_a_child(void) {
    if (fork() == 0) close(1), close(2), _exit(getchar());
}

static void killed(void) { abort(); }

static void until_it_fails(void) {
    char *host = pinned(MB), *device = on_device(MB);
    int status = 0;
    puts("copying");
    fflush(stdout);
    while (!status) status = cudaMemcpy(host, device, MB, OUT);
    IS(status, UNAVAILABLE);
    IS(cudaDeviceSynchronize(), UNAVAILABLE);
    puts("told");
}

// Ten times each: a new handle, an asynchronous call and a getter.
static void chatter(void) {
    char *device = on_device(8);
    for (int round = 0, count; round < 10; round++) {
        OK(cudaMemsetAsync(device, round, 8, new_stream()));
        OK(cudaGetDeviceCount(&count));
    }
    OK(cudaDeviceSynchronize());
}

MAIN(CASE(properties), CASE(copies), CASE(rows), CASE(slices), CASE(graph), CASE(threads),
     CASE(forks), CASE(mistakes), CASE(reset), CASE(driver), CASE(refusals), CASE(tenant), CASE(killed),
     CASE(leaves_a_child),
     CASE(until_it_fails), CASE(chatter))
