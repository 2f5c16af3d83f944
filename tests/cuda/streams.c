// What waits for what. A host function holds a stream up, as a long kernel would.
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "check.h"

enum { MB = 1 << 20 };

static atomic_int gate;

static void hold(void *byte) {
    while (!gate) usleep(100);
    if (byte) *(char *)byte = 77;
}

static handle unordered_stream(void) {
    handle stream;
    OK(cudaStreamCreateWithFlags(&stream, 1));
    return stream;
}

static handle held(handle stream) {
    gate = 0;
    OK(cudaLaunchHostFunc(stream, hold, 0));
    return stream;
}

// More small copies each way than a ring has slots.
static void there_and_back(handle stream, char *device) {
    static char host[2][100000];
    for (int round = 0; round < 20; round++) {
        scramble(host[0], sizeof host[0]);
        OK(cudaMemcpyAsync(device, host[0], sizeof host[0], IN, stream));
        OK(cudaMemcpyAsync(host[1], device, sizeof host[1], OUT, stream));
        OK(memcmp(host[0], host[1], sizeof host[0]));
    }
}

// Nothing behind a host function happens until it returns, and then sees what it wrote.
static void order(void) {
    handle stream = new_stream(), other = new_stream(), event;
    char *host = pinned(3 * MB), *device = on_device(2 * MB);
    scramble(host, 3 * MB);
    host[0] = gate = 0;
    OK(cudaEventCreate(&event));
    OK(cudaLaunchHostFunc(stream, hold, host));
    OK(cudaMemcpyAsync(device, host, MB, IN, stream));
    OK(cudaMemcpyAsync(host + MB, device, MB, OUT, stream));
    OK(cudaEventRecord(event, stream));
    OK(cudaStreamWaitEvent(other, event, 0));
    OK(cudaMemcpyAsync(device + MB, host + MB, MB, IN, other));
    OK(cudaMemcpyAsync(host + 2 * MB, device + MB, MB, OUT, other));
    IS(cudaEventQuery(event), NOT_READY);
    IS(cudaStreamQuery(other), NOT_READY);
    gate = 1;
    OK(cudaEventSynchronize(event));
    OK(memcmp(host + MB, host, MB));
    OK(cudaStreamSynchronize(other));
    IS(host[2 * MB], 77);
    OK(memcmp(host + 2 * MB, host, MB));
}

static void legacy(void) {
    char *device = on_device(1), *host = pinned(1), byte = *host = 0;
    handle stream = held(new_stream());
    OK(cudaMemsetAsync(device, 1, 1, stream));
    OK(cudaMemset(device, 2, 1));
    OK(cudaMemsetAsync(host, 3, 1, 0));
    IS(cudaStreamQuery(0), NOT_READY);
    IS(*host, 0);
    gate = 1;
    OK(cudaMemcpy(&byte, device, 1, OUT));
    IS(byte, 2);
    IS(*host, 3);
}

// Copies that wait on one stream hold up none on another; and more streams than rings still work.
static void overtaking(void) {
    enum { STREAMS = 12, SIZE = 8192 };
    char *host = pinned(2 * STREAMS * SIZE), *device = on_device(STREAMS * SIZE), *more = on_device(MB);
    handle first = held(unordered_stream()), event;
    scramble(host, STREAMS * SIZE);
    OK(cudaEventCreate(&event));
    OK(cudaEventRecord(event, first));
    for (int at = 0; at < STREAMS; at++) {
        handle stream = at ? unordered_stream() : first;
        OK(cudaStreamWaitEvent(stream, event, 0));
        OK(cudaMemcpyAsync(device + at * SIZE, host + at * SIZE, SIZE, IN, stream));
        OK(cudaMemcpyAsync(host + (STREAMS + at) * SIZE, device + at * SIZE, SIZE, OUT, stream));
        if (at == 0) there_and_back(unordered_stream(), more);
    }
    gate = 1;
    OK(cudaDeviceSynchronize());
    OK(memcmp(host, host + STREAMS * SIZE, STREAMS * SIZE));
}

static void *wait_for_all(void *to_free) {
    OK(to_free ? cudaFree(to_free) : cudaDeviceSynchronize());
    IS(gate, 1);
    return 0;
}

// One thread's wait for the whole device holds up no other thread.
static void bystander(void) {
    char *device = on_device(MB), *to_free[] = {0, on_device(1)};
    handle busy = unordered_stream(), idle = unordered_stream();
    for (int at = 0; at < 2; at++) {
        pthread_t waiter;
        held(busy);
        OK(cudaStreamSynchronize(idle));
        OK(pthread_create(&waiter, 0, wait_for_all, to_free[at]));
        usleep(20000);
        there_and_back(idle, device);
        gate = 1;
        OK(pthread_join(waiter, 0));
    }
}

static void call_cuda(void *status) { *(int *)status = cudaDeviceSynchronize(); }

static void host_functions_may_not_call(void) {
    int status = 0;
    OK(cudaLaunchHostFunc(0, call_cuda, &status));
    OK(cudaDeviceSynchronize());
    IS(status, NOT_PERMITTED);
}

// A capture takes in a stream that follows it, leaves others alone, and refuses at the call.
static void capture(void) {
    handle stream = new_stream(), side = unordered_stream(), event, graph, instance;
    char *host = pinned(1), *device = on_device(1), *more = on_device(MB);
    OK(cudaEventCreate(&event));
    OK(cudaStreamBeginCapture(stream, 2));
    OK(cudaEventRecord(event, stream));
    OK(cudaStreamWaitEvent(side, event, 0));
    OK(cudaMemsetAsync(device, 8, 1, side));
    OK(cudaEventRecord(event, side));
    OK(cudaStreamWaitEvent(stream, event, 0));
    OK(cudaMemcpyAsync(host, device, 1, OUT, stream));
    there_and_back(unordered_stream(), more);
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&instance, graph, 0));
    OK(cudaGraphLaunch(instance, stream));
    OK(cudaStreamSynchronize(stream));
    IS(*host, 8);

    OK(cudaStreamBeginCapture(stream, 2));
    IS(cudaMemset(device, 0, 1), CAPTURE_IMPLICIT);
    cudaStreamEndCapture(stream, &graph);
}

// More in all than the box will hold for graphs at once.
static void recapture(void) {
    char *host = pinned(16 * MB), *device = on_device(16 * MB);
    handle stream = new_stream(), graph, instance;
    for (int round = 0; round <= 300; round++) {
        OK(cudaStreamBeginCapture(stream, 2));
        OK(cudaMemcpyAsync(device, host, 16 * MB - round, IN, stream));
        OK(cudaStreamEndCapture(stream, &graph));
        if (round == 0) OK(cudaGraphInstantiate(&instance, graph, 0));
        OK(cudaGraphDestroy(graph));
    }
    host[5] = 6;
    OK(cudaGraphLaunch(instance, stream));
    OK(cudaMemcpy(host, device + 5, 1, OUT));
    IS(*host, 6);
}

MAIN(CASE(order), CASE(legacy), CASE(overtaking), CASE(bystander), CASE(host_functions_may_not_call),
     CASE(capture), CASE(recapture))
