// The library's entry points, which hook.py calls.
#include "kernels.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

// A context's `cb_eval`, with its workspace as the user data. It asks for no result, so the graph runs in one piece.
// A node that a GPU or another machine computes has its result outside host memory, and is never touched.
EXPORT bool kernels_hook(struct ggml_tensor *node, bool is_asking, void *user_data) {
    workspace *work = user_data;
    const bool is_attention = node->op == GGML_OP_FLASH_ATTN_EXT, is_matmul = node->op == GGML_OP_MUL_MAT && work->has_matmul;
    if ((is_attention || is_matmul) && node->buffer && work->is_host(node->buffer)) {
        if (is_attention) replace_attention(node, work);
        if (is_matmul) replace_matmul(node, work);
    }
    return !is_asking;
}

EXPORT size_t kernels_workspace_size(int threads) { return sizeof(workspace) + (size_t)threads * THREAD_BYTES; }

// Prepares zeroed memory of that size, aligned to 64 bytes. `is_host` is ggml_backend_buffer_is_host.
EXPORT void kernels_workspace_init(workspace *work, int threads, bool has_matmul, bool (*is_host)(struct ggml_backend_buffer *)) {
    work->threads = threads;
    work->has_matmul = has_matmul;
    work->is_host = is_host;
}

EXPORT int kernels_nodes_run(workspace *work) { return work->nodes_run; }
