// What the two programs of random cases share. Each holds a kernel to a plain reference, and prints what differs.
// They are programs of their own, so that they also run under AddressSanitizer and qemu. Usage: PROGRAM SEED CASES
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

bool kernels_hook(struct ggml_tensor *, bool, void *);
size_t kernels_workspace_size(int);
void kernels_workspace_init(workspace *, int, bool, bool (*)(struct ggml_backend_buffer *));

static uint64_t seed;
static int below(int limit) { return ((seed = seed * 6364136223846793005u + 1442695040888963407u) >> 33) % limit; }
#define ONE_OF(...) ((int[]){__VA_ARGS__})[below(sizeof((int[]){__VA_ARGS__}) / sizeof(int))]
static half random_half(void) { return below(2) << 15 | (12 + below(4)) << 10 | below(1024); }
static double from_half(half x) {
    const int exponent = x >> 10 & 31, fraction = x & 1023;
    return (x >> 15 ? -1 : 1) * (exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24));
}
static double half_at(const void *from) {
    half x;
    memcpy(&x, from, 2);
    return from_half(x);
}
static bool is_host(struct ggml_backend_buffer *buffer) { return *(bool *)buffer; }

typedef struct { struct ggml_tensor *node; int thread, threads; } call;
static void *run_thread(void *argument) {
    const call *own = argument;
    const custom_params *params = (custom_params *)own->node->op_params;
    params->run(own->node, own->thread, own->threads, params->workspace);
    return NULL;
}
static void run(struct ggml_tensor *node, int threads) {
    call calls[16];
    pthread_t handles[16];
    for (int i = 0; i < threads; i++) {
        calls[i] = (call){node, i, threads};
        pthread_create(&handles[i], NULL, run_thread, &calls[i]);
    }
    for (int i = 0; i < threads; i++) pthread_join(handles[i], NULL);
}

// Has the hook replace the node, and computes it. Returns what went wrong, or NULL.
static const char *compute(struct ggml_tensor *node, workspace *work) {
    static bool on_host;
    node->buffer = (void *)&on_host;
    on_host = false;
    kernels_hook(node, true, work);
    if (node->op == GGML_OP_CUSTOM) return "a node on a device was replaced";
    on_host = true;
    kernels_hook(node, true, work);
    if (node->op != GGML_OP_CUSTOM) return "the node was not replaced";

    const size_t bytes = node->nb[3] * node->ne[3];
    void *on_one_thread = malloc(bytes);
    run(node, 1);
    memcpy(on_one_thread, node->data, bytes);
    memset(node->data, 0xFF, bytes);
    run(node, ONE_OF(2, 3, 7, 16));  // the workspace is made for fewer than 16
    const bool is_same = !memcmp(on_one_thread, node->data, bytes);
    free(on_one_thread);
    return is_same ? NULL : "the result depends on the threads";
}

static bool check_case(int number, workspace *work);

int main(int count, char **arguments) {
    seed = atoi(arguments[1]);
    char *memory = calloc(1, kernels_workspace_size(7) + 64);
    workspace *work = (workspace *)(memory + -(uintptr_t)memory % 64);
    kernels_workspace_init(work, 7, true, is_host);
    int passed = 0, cases = atoi(arguments[2]);
    for (int number = 0; number < cases; number++) passed += check_case(number, work);
    printf("%s: %d of %d\n", INSTRUCTIONS, passed, cases);
    free(memory);
    return passed < cases;
}
