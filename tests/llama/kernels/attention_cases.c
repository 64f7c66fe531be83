// Random attention nodes, against a softmax in doubles.
#include "cases.h"

enum { TILE = 64, MAX_HEAD = 576, MASKED = 0xFC00, NOT_A_NUMBER = 0x7E00 };

static float uniform(void) { return below(2001) / 1000.f - 1; }

// Heads lie beside each other for each token, as in the engine's queries and caches.
static struct ggml_tensor tensor(enum ggml_type type, int size, int tokens, int heads, int sequences) {
    const size_t row = type == GGML_TYPE_Q8_0 ? size / 32 * 34 : size * (type == GGML_TYPE_F16 ? 2 : 4), token = row * heads;
    return (struct ggml_tensor){.type = type, .ne = {size, tokens, heads, sequences}, .nb = {row / size, token, row, token * tokens},
                                .data = malloc(token * tokens * sequences)};
}
#define AT(type, t, token, head, sequence) ((type *)((char *)(t).data + (token) * (t).nb[1] + (head) * (t).nb[2] + (sequence) * (t).nb[3]))

static double cached(struct ggml_tensor cache, int cell, int head, int sequence, int d) {
    const char *row = AT(char, cache, cell, head, sequence);
    if (cache.type == GGML_TYPE_F16) return half_at(row + 2 * d);
    return half_at(row + d / 32 * 34) * (int8_t)row[d / 32 * 34 + 2 + d % 32];
}

// The cache's last cell, and so any column that maps to it, holds NaN. No token sees it.
static void fill_cache(struct ggml_tensor cache) {
    for (size_t i = 0; i < cache.nb[3] * cache.ne[3] / 2; i++) {
        half *out = (half *)cache.data + i;
        const bool is_last_cell = 2 * i / cache.nb[1] % cache.ne[1] == cache.ne[1] - 1u;
        if (cache.type == GGML_TYPE_F16) *out = is_last_cell ? NOT_A_NUMBER : random_half();
        else if (i % 17) *out = below(1 << 16);
        else *out = is_last_cell ? NOT_A_NUMBER : random_half() - (7 << 10);
    }
}

static bool check_case(int number, workspace *work) {
    const int dk = ONE_OF(16, 64, 64, 80, 96, 128, 256, 576), dv = below(4) ? dk : ONE_OF(16, 48, 128, 512);
    const int group = ONE_OF(1, 2, 3, 4, 5, 8, 16), heads = below(12) ? ONE_OF(1, 2, 5) : 33, sequences = ONE_OF(1, 1, 2, 4);
    int tokens = ONE_OF(1, 1, 2, 3, 4, 7, 16, 33, 70, 200), columns = TILE * ONE_OF(1, 4, 8, 37);
    while (tokens > 1 && 1.0 * tokens * group * heads * sequences * columns * (dk + dv) > 1.5e7) {
        if (below(2) || columns == TILE) tokens /= 2; else columns = TILE * CEIL_DIV(columns / TILE, 2);
    }
    const bool shares_cache = below(2), has_sinks = !below(3), has_holes = !below(3);
    const int window = below(3) ? columns : 1 + below(200), caches = shares_cache ? 1 : sequences;
    const float scale = ONE_OF(1, 1, 30) / sqrtf(dk), soft_cap = ONE_OF(0, 0, 2, 50);

    const enum ggml_type type = dk % 32 || dv % 32 || below(2) ? GGML_TYPE_F16 : GGML_TYPE_Q8_0;
    struct ggml_tensor q = tensor(GGML_TYPE_F32, dk, tokens, heads * group, sequences);
    struct ggml_tensor k = tensor(type, dk, columns, heads, caches), v = tensor(type, dv, columns, heads, caches);
    struct ggml_tensor mask = tensor(GGML_TYPE_F16, columns, tokens, 1, sequences), cells = tensor(GGML_TYPE_I32, columns, sequences, 1, 1);
    struct ggml_tensor sinks = tensor(GGML_TYPE_F32, heads * group, 1, 1, 1), node = tensor(GGML_TYPE_F32, dv, heads * group * tokens, 1, sequences);
    node.nb[2] = node.nb[1] * heads * group;
    for (size_t i = 0; i < q.nb[3] * sequences / 4; i++) ((float *)q.data)[i] = uniform();
    for (int i = 0; i < heads * group; i++) ((float *)sinks.data)[i] = 4 * uniform();
    fill_cache(k);
    fill_cache(v);
    for (int s = 0; s < sequences; s++) {
        const int length = below(columns);
        for (int c = 0; c < columns; c++) {
            AT(int32_t, cells, s, 0, 0)[c] = c < length ? below(columns - 1) : ONE_OF(-1, columns - 1);
            for (int t = 0; t < tokens; t++) {
                const int position = length - tokens + t;
                const bool is_seen = c <= position && c > position - window && !(has_holes && !below(4));
                AT(half, mask, t, 0, s)[c] = is_seen ? 0 : MASKED;
            }
        }
    }

    node.op = GGML_OP_FLASH_ATTN_EXT;
    memcpy(node.src, (struct ggml_tensor *[]){&q, &k, &v, &mask, has_sinks ? &sinks : NULL, shares_cache ? &cells : NULL}, 6 * sizeof(void *));
    memcpy(node.op_params, (float[]){scale, 0, soft_cap}, 3 * sizeof(float));
    const char *fault = compute(&node, work);

    double worst = 0;
    for (int sample = 0; sample < 24; sample++) {
        const int s = below(sequences), t = sample ? below(tokens) : tokens - 1, h = below(heads * group);
        double total = has_sinks ? exp(((float *)sinks.data)[h]) : 0, sums[MAX_HEAD] = {0};
        for (int c = 0; c < columns; c++) {
            if (AT(half, mask, t, 0, s)[c] == MASKED) continue;
            const int cell = shares_cache ? AT(int32_t, cells, s, 0, 0)[c] : c;
            double score = 0;
            for (int d = 0; d < dk; d++) score += AT(float, q, t, h, s)[d] * cached(k, cell, h / group, s % caches, d);
            const double weight = exp(soft_cap ? soft_cap * tanh(score * scale / soft_cap) : score * scale);
            total += weight;
            for (int d = 0; d < dv; d++) sums[d] += weight * cached(v, cell, h / group, s % caches, d);
        }
        for (int d = 0; d < dv; d++) {
            const double error = fabs(AT(float, node, h, t, s)[d] - (total ? sums[d] / total : 0));
            worst = isnan(error) ? INFINITY : MAX(worst, error);
        }
    }
    for (void **each = (void *[]){q.data, k.data, v.data, mask.data, cells.data, sinks.data, node.data, NULL}; *each; each++) free(*each);
    if (!fault && worst < 2e-4) return true;
    printf("case %d: %s, by %g; type %d dk %d dv %d group %d heads %d sequences %d tokens %d columns %d\n", number,
           fault ? fault : "a result is wrong", worst, type, dk, dv, group, heads, sequences, tokens, columns);
    return false;
}
