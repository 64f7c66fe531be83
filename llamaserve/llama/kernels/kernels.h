// What the kernels share. Each turns a node of the engine's graph into a CUSTOM node, which ggml runs on its own threads.
#pragma once
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "ggml.h"
#include "vectors.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// core/machine/kernels.py counts these two in the memory plan.
enum { SHARED_BYTES = 16 << 20, THREAD_BYTES = 2 << 20 };
enum { COUNTERS = 32 };

// All the memory that one llama.cpp context needs. Pages that a model's shapes don't reach are never touched.
typedef struct {
    bool (*is_host)(struct ggml_backend_buffer *);
    int threads;      // that have scratch memory
    bool has_matmul;  // or else only attention is replaced
    atomic_int nodes_run;
    _Alignas(64) atomic_int next_task, threads_done, counters[COUNTERS];  // all 0 between two nodes
    _Alignas(64) char shared[SHARED_BYTES];
    char scratch[][THREAD_BYTES];
} workspace;

// A CUSTOM node's `op_params`. The first three fields are ggml's.
typedef struct {
    ggml_custom_op_t run;
    int tasks;
    void *workspace;
    float scale, soft_cap;
} custom_params;

// Each replaces the node if its kernel covers it, and otherwise leaves it to the engine.
void replace_attention(struct ggml_tensor *node, workspace *work);
void replace_matmul(struct ggml_tensor *node, workspace *work);

INLINE void make_custom(struct ggml_tensor *node, custom_params params) {
    memcpy(node->op_params, &params, sizeof params);
    node->op = GGML_OP_CUSTOM;
}

// Each thread calls this as it leaves a node. The last one resets the workspace, while ggml's barrier holds the others.
INLINE void leave_node(workspace *work, int threads) {
    if (++work->threads_done < threads) return;
    for (int i = 0; i < COUNTERS; i++) atomic_store_explicit(&work->counters[i], 0, memory_order_relaxed);
    work->threads_done = work->next_task = 0;
    work->nodes_run++;
}

INLINE void prefetch(const char *from, size_t bytes) {
    for (size_t offset = 0; offset < bytes; offset += 64) __builtin_prefetch(from + offset);
}
