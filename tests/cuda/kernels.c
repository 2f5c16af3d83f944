// Launches. The kernels are real PTX, which fake_driver.c also knows by name.
#include "check.h"

#define PTX \
    ".version 7.0\n.target sm_70\n.address_size 64\n" \
    ".visible .global .u32 total;\n" \
    ".global .b8 text[] = {104, 105, 10, 0};\n" \
    ".extern .func (.param .b32 result) vprintf(.param .b64 format, .param .b64 values);\n" \
    ".visible .entry add(.param .u8 small, .param .u64 to, .param .u32 large) {\n" \
    "  .reg .u64 %to; .reg .u32 %small, %large;\n" \
    "  ld.param.u8 %small, [small]; ld.param.u64 %to, [to]; ld.param.u32 %large, [large];\n" \
    "  add.u32 %large, %large, %small; red.add.u32 [%to], %large; red.global.add.u32 [total], 1;\n" \
    "  ret;\n}\n" \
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
    return cudaLaunchKernel(&add, ONE, block, (void *[]){&small, &to, &large}, 0, 0);
}

static unsigned read_word(char *device) {
    unsigned word;
    OK(cudaMemcpy(&word, device, 4, OUT));
    return word;
}

static void launches(void) {
    char *sum = on_device(4);
    unsigned count = 7;
    OK(cudaMemset(sum, 0, 4));
    OK(cudaMemcpyToSymbol(&total, &count, 4, 0, IN));
    for (int round = 0; round < 5000; round++) OK(launch(sum, (dim3){2, 1, 1}));
    IS(read_word(sum), 5000 * 2 * 1003);
    OK(cudaMemcpyFromSymbol(&count, &total, 4, 0, OUT));
    IS(count, 7 + 5000 * 2);
    IS(cudaMemcpyFromSymbol(&count, &total, 4, 1, OUT), INVALID_VALUE);
    IS(launch(sum, (dim3){2048, 1, 1}), INVALID_CONFIGURATION);
    printf("before\n");
    OK(cudaLaunchKernel(&greet, ONE, ONE, 0, 0, 0));
    OK(cudaDeviceSynchronize());
    printf("after\n");
}

// The fault surfaces at the next wait, and stays.
static void fault(void) {
    static char host[1 << 20];
    char *sum = on_device(sizeof host);
    OK(launch(0, ONE));
    IS(cudaMemcpy(host, sum, sizeof host, OUT), ILLEGAL_ADDRESS);
    IS(cudaDeviceSynchronize(), ILLEGAL_ADDRESS);
    IS(cudaMalloc(&sum, 4), ILLEGAL_ADDRESS);
}

static void leaves_a_kernel_running(void) {
    OK(cudaLaunchKernel(&hang, ONE, ONE, 0, 0, 0));
    on_device(4);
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

MAIN(CASE(launches), CASE(fault), CASE(leaves_a_kernel_running), CASE(large_module))
