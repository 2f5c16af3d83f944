// Launches. The kernels are real PTX, which fake_driver.c also knows by name.
#include <dlfcn.h>
#include <unistd.h>

#include "check.h"

#define PTX_HEAD ".version 7.0\n.target sm_70\n.address_size 64\n.visible .global .u32 total;\n"
#define PTX_ADD \
    ".visible .entry add(.param .u8 small, .param .u64 to, .param .u32 large) {\n" \
    "  .reg .u64 %to; .reg .u32 %small, %large;\n" \
    "  ld.param.u8 %small, [small]; ld.param.u64 %to, [to]; ld.param.u32 %large, [large];\n" \
    "  add.u32 %large, %large, %small; red.add.u32 [%to], %large; red.global.add.u32 [total], 1;\n" \
    "  ret;\n}\n"
#define PTX \
    PTX_HEAD PTX_ADD \
    ".global .b8 text[] = {104, 105, 10, 0};\n" \
    ".extern .func (.param .b32 result) vprintf(.param .b64 format, .param .b64 values);\n" \
    ".visible .entry greet() {\n" \
    "  .reg .u64 %text; .reg .b32 %result; cvta.global.u64 %text, text;\n" \
    "  call (%result), vprintf, (%text, %text); ret;\n}\n" \
    ".visible .entry hang() { again: nanosleep.u32 1000; bra again; }\n"

static const dim3 ONE = {1, 1, 1};
// What stands for each kernel and variable on the host.
static char add, greet, hang;
static unsigned total;

__attribute__((constructor)) static void register_as_nvcc_does(void) {
    void *binary = __cudaRegisterFatBinary(PTX);
    __cudaRegisterFunction(binary, &add, "add", "add");
    __cudaRegisterFunction(binary, &greet, "greet", "greet");
    __cudaRegisterFunction(binary, &hang, "hang", "hang");
    __cudaRegisterVar(binary, &total, "total", "total");
}

static int launch(char *to, dim3 block) {
    unsigned char small = 3;
    unsigned large = 1000;
    dim3 grid;
    size_t shared;
    handle stream;
    OK(__cudaPushCallConfiguration(ONE, block, 0, 0));
    OK(__cudaPopCallConfiguration(&grid, &block, &shared, &stream));
    return cudaLaunchKernel(&add, grid, block, (void *[]){&small, &to, &large}, shared, stream);
}

static unsigned read_word(char *device) {
    unsigned word;
    OK(cudaMemcpy(&word, device, 4, OUT));
    return word;
}

static void launch_late(void) { OK(launch(on_device(4), ONE)); }

static void launches(void) {
    atexit(launch_late);
    char *sum = on_device(4);
    unsigned count = 7;
    OK(cudaMemset(sum, 0, 4));
    OK(cudaMemcpyToSymbol(&total, &count, 4, 0, IN));
    for (int round = 0; round < 5000; round++) OK(launch(sum, (dim3){2, 1, 1}));
    IS(read_word(sum), 5000 * 2 * 1003);
    OK(cudaMemcpyFromSymbol(&count, &total, 4, 0, OUT));
    IS(count, 7 + 5000 * 2);
    IS(cudaMemcpyFromSymbol(&count, &total, 4, 1, OUT), INVALID_VALUE);
    IS(launch(sum, (dim3){2048, 1, 1}), INVALID_VALUE);
    IS(cudaLaunchKernel(&greet, ONE, ONE, 0, 1 << 20, 0) != 0, 1);
    printf("before\n");
    OK(cudaLaunchKernel(&greet, ONE, ONE, 0, 0, 0));
    OK(cudaDeviceSynchronize());
    printf("between\n");
    OK(cudaLaunchKernel(&greet, ONE, ONE, 0, 0, 0));
    read_word(sum);
    printf("after\n");
    OK(cudaLaunchKernel(&greet, ONE, ONE, 0, 0, 0));
    OK(cudaStreamSynchronize(0));
    printf("last\n");
}

static _Atomic int told;

static void tell(handle stream, int status, void *unused) { (void)stream, (void)unused, told = status; }

// The fault surfaces at the next wait, and stays.
static void fault(void) {
    static char host[1 << 20];
    char *sum = on_device(sizeof host);
    OK(launch(0, ONE));
    OK(cudaStreamAddCallback(0, tell, 0, 0));
    IS(cudaMemcpy(host, sum, sizeof host, OUT), ILLEGAL_ADDRESS);
    IS(cudaDeviceSynchronize(), ILLEGAL_ADDRESS);
    IS(cudaMalloc(&sum, 4), ILLEGAL_ADDRESS);
    while (!told) usleep(1000);
    IS(told, ILLEGAL_ADDRESS);
    OK(cudaDeviceReset());
    IS(cudaMalloc(&sum, 4), UNAVAILABLE);
    IS(sum == 0, 1);
}

static void passes_host_memory(void) { OK(launch(pinned(4), (dim3){1, 1, 2})); }

static void opens_the_local_driver(void) { IS(dlopen("box/libcuda.so.1", RTLD_NOW) != 0, 1); }

static void leaves_a_kernel_running(void) {
    OK(cudaLaunchKernel(&hang, ONE, ONE, 0, 0, 0));
    on_device(4);
}

// Such memory belongs to no context, so the next program must find that it has gone too.
static void leaves_pooled_memory(void) {
    size_t free, total;
    char *memory;
    OK(cudaMemGetInfo(&free, &total));
    IS(free > total / 2, 1);
    OK(cudaMallocAsync(&memory, total / 2, 0));
}

static void reads_a_node(void) {
    unsigned char small = 3;
    unsigned large = 1000;
    char *to = on_device(4);
    handle graph, node;
    kernel_node given = {&add, ONE, {7, 1, 1}, 0, (void *[]){&small, &to, &large}, 0}, found;
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphAddKernelNode(&node, graph, 0, 0, &given));
    OK(cudaGraphKernelNodeGetParams(node, &found));
    IS(found.function == &add && found.block.x == 7, 1);
    IS(*(char *)found.each[0] == 3 && *(char **)found.each[1] == to && *(unsigned *)found.each[2] == 1000, 1);

    // A change that the fake refuses, after one that it allows.
    handle instance;
    OK(cudaGraphInstantiate(&instance, graph, 0));
    OK(cudaGraphExecKernelNodeSetParams(instance, node, &given));
    given.function = &greet;
    IS(cudaGraphExecKernelNodeSetParams(instance, node, &given), INVALID_VALUE);
}

// Links a library, which outlives the context that was current.
static void links(void) {
    handle context, link, library, kernel;
    char log[100] = "", *image;
    void *values[] = {log, (void *)sizeof log};
    size_t size;
    OK(cuInit(0));
    OK(cuCtxCreate_v2(&context, 0, 0));
    OK(cuLinkCreate_v2(2, (int[]){5, 6}, values, &link));
    OK(cuLinkAddData_v2(link, 1, PTX, sizeof PTX, "kernels", 0, 0, 0));
    OK(cuLinkComplete(link, &image, &size));
    OK(cuLibraryLoadData(&library, image, 0, 0, 0, 0, 0, 0));
    OK(cuCtxDestroy_v2(context));
    OK(cuModuleGetFunction(&kernel, library, "add"));
    handle all[3] = {0};
    OK(cuModuleEnumerateFunctions(all, 3, library));
    IS(all[0] == kernel || all[1] == kernel || all[2] == kernel, 1);

    values[1] = (void *)sizeof log;
    OK(cuLinkAddData_v2(link, 1, "nonsense", 8, "more", 0, 0, 0));
    IS(cuLinkComplete(link, &image, &size), 218);
    IS(strlen(log) > 0, 1);
}

// A module large enough for the box to keep, launched with its arguments in one buffer.
static void large_module(void) {
    static char image[400000] = PTX;
    memset(image + strlen(image), '\n', sizeof image - 1 - strlen(image));
    handle module, kernel;
    struct { unsigned char small; char *to; unsigned large; } packed = {1, on_device(4), 20};
    size_t size = 20;
    OK(cudaMemset(packed.to, 0, 4));
    OK(cuModuleLoadData(&module, image));
    IS(cuModuleGetFunction(&kernel, module, "absent"), NOT_FOUND);
    OK(cuModuleGetFunction(&kernel, module, "add"));
    OK(cuLaunchKernel(kernel, 3, 1, 1, 1, 1, 1, 0, 0, 0, (void *[]){(void *)1, &packed, (void *)2, &size, 0}));
    IS(read_word(packed.to), 63);
}

// With no module that prints, the box ends these waits without the driver's help.
static void quiet_module(void) {
    handle module, kernel;
    unsigned char small = 1;
    unsigned large = 2;
    char *to = on_device(4);
    void *arguments[] = {&small, &to, &large};
    OK(cudaMemset(to, 0, 4));
    OK(cuModuleLoadData(&module, PTX_HEAD PTX_ADD));
    OK(cuModuleGetFunction(&kernel, module, "add"));
    for (int round = 0; round < 100; round++) {
        OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, arguments, 0));
        OK(cudaStreamSynchronize(0));
        OK(cudaStreamQuery(0));
    }
    IS(read_word(to), 300);
    to = 0;
    OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, arguments, 0));
    IS(cudaStreamSynchronize(0), ILLEGAL_ADDRESS);
}

MAIN(CASE(launches), CASE(quiet_module), CASE(fault), CASE(leaves_a_kernel_running), CASE(leaves_pooled_memory),
     CASE(reads_a_node), CASE(links), CASE(passes_host_memory), CASE(opens_the_local_driver),
     CASE(large_module))
