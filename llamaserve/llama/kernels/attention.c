// Flash attention for the CPU that reads each row of the KV cache once, for all the queries that share it.
//
// For a step of a few tokens, llama.cpp takes one query head at a time and reads the cache again for each. In a long
// conversation that is most of the step.
//
// A *row* is one query: a token and one of the query heads that share a KV head. A *column* is a cached token.
// A node is cut into *blocks* of rows. Where there are few blocks, each is also cut into *parts* by its columns. A part
// keeps an online softmax for each row, and the thread that ends a block's last part joins them. The cuts depend only on
// the node's shape, so the result is the same on any number of threads.
#include "kernels.h"
#include "panels.h"

enum {
    TILE = 64,                   // columns that are scored together
    BLOCK_ROWS = 192,            // the most rows in a block: whole tokens for groups of 1, 2, 3, 4, 6, 8, 12 or 16 heads
    FEW_ROWS = MAX(8, LANES),    // up to this many, rows would leave lanes empty, so the head's values fill the lanes
    MAX_HEAD = 576,              // the longest key or value
    TASKS = COUNTERS,            // a node is cut into about this many pieces, so that the threads end together
    SHARED_FLOATS = 1 << 20,     // for the states of all parts
    MASKED = 0xFC00,             // minus infinity as a half float
};
static const float LOWEST = -1e30f;  // a row's largest score before it has any; infinity would give inf - inf

// A row's state is `dv` weighted sums of values, then its largest score, then the sum of its weights.
enum { LARGEST, TOTAL, STATE_TAIL };

typedef struct {
    float keys[TILE * (MAX_HEAD + LANES)], values[TILE * (MAX_HEAD + LANES)];
    panel rows[BLOCK_ROWS / PANEL * (2 * MAX_HEAD + STATE_TAIL)];
    float states[BLOCK_ROWS * (MAX_HEAD + STATE_TAIL)];
} thread_scratch;

_Static_assert(sizeof(thread_scratch) <= THREAD_BYTES && SHARED_FLOATS * sizeof(float) <= SHARED_BYTES, "the workspace is too small");

typedef struct {
    struct ggml_tensor *node;
    const struct ggml_tensor *q, *k, *v, *mask, *sinks;
    const char *keys, *values;  // as `cache_of` gives them
    const int32_t *cells;       // the KV cell of each column, where sequences share one cache; else NULL
    int dk, dv, group, state_size;
    bool is_q8;  // the type of the keys and the values, or else F16
    float scale, soft_cap;
    int sequence, first_head, heads, first_row, rows;  // `rows` rows for each of `heads` KV heads
} block;

typedef enum { OPEN, MIXED, CLOSED } visibility;

typedef struct {
    visibility kind;
    int first_column;
    int32_t cells[TILE];
} tile;

INLINE const float *query_of(const block *b, int head, int row) {
    const size_t *stride = b->q->nb;
    const int token = row / b->group, query_head = head * b->group + row % b->group;
    return (float *)((char *)b->q->data + token * stride[1] + query_head * stride[2] + b->sequence * stride[3]);
}

INLINE const half *mask_of(const block *b, int token) {
    return (half *)((char *)b->mask->data + token * b->mask->nb[1] + b->sequence % b->mask->ne[3] * b->mask->nb[3]);
}

// Returns the sequence's key or value of cell 0 and KV head 0. A cell is nb[1] bytes on, and a head nb[2].
INLINE const char *cache_of(const block *b, const struct ggml_tensor *cache) {
    return (char *)cache->data + b->sequence / (b->q->ne[3] / cache->ne[3]) * cache->nb[3];
}

// Returns the values d to d + LANES of a key or a value. A Q8_0 block is a half float, and then 32 bytes that it scales.
INLINE vec load(const char *row, int d, const bool is_q8) {
    if (!is_q8) return widen((half *)row + d);
    const char *block = row + d / 32 * 34;
    return widen_bytes((int8_t *)block + 2 + d % 32) * splat_half((half *)block);
}

INLINE size_t row_bytes(int length, const bool is_q8) { return is_q8 ? length / 32 * 34 : 2 * length; }

// Returns whether `rows` rows see all, some or none of a tile. It marks the columns that none sees with MASKED.
static visibility visibility_of(const block *b, int first_row, int rows, int first_column, half *restrict unseen) {
    half any = 0, all = MASKED;
    for (int c = 0; c < TILE; c++) unseen[c] = MASKED;
    for (int token = first_row / b->group; token <= (first_row + rows - 1) / b->group; token++) {
        const half *mask = mask_of(b, token) + first_column;
        for (int c = 0; c < TILE; c++) {
            any |= mask[c];
            unseen[c] &= mask[c];
        }
    }
    for (int c = 0; c < TILE; c++) all &= unseen[c];
    if (all == MASKED) return CLOSED;
    return any ? MIXED : OPEN;
}

// Finds the next tile that the block sees, from `column` up to `end`, and returns whether there is one.
// A column that no row sees may hold anything, even NaN, or have no cell. It is given a cell that is seen.
static bool find_tile(const block *b, int column, int end, tile *found) {
    for (; column < end; column += TILE) {
        half unseen[TILE];
        found->kind = visibility_of(b, b->first_row, b->rows, column, unseen);
        if (found->kind == CLOSED) continue;
        int seen = 0;
        while (unseen[seen] == MASKED) seen++;
        for (int c = 0; c < TILE; c++) {
            const int source = column + (unseen[c] == MASKED ? seen : c);
            found->cells[c] = b->cells ? MAX(b->cells[source], 0) : source;
        }
        found->first_column = column;
        return true;
    }
    return false;
}

INLINE vec soft_capped(const block *b, vec scores) {
    if (!b->soft_cap) return scores;
    return b->soft_cap * hyperbolic_tangent(scores * (1 / b->soft_cap));
}

// ---- Few rows, as in decode. Memory is the limit, so all heads take one tile before the next is read.

// How far the next tile has been prefetched. A cell's heads lie side by side, and memory is much faster when it is
// read in order, so this goes through all heads of one column before the next.
typedef struct {
    const tile *tile;  // or NULL, after the last
    int column, head;
} prefetcher;

// Prefetches one more key and value.
INLINE void prefetch_next(const block *b, const bool is_q8, prefetcher *ahead) {
    if (!ahead->tile || ahead->column == TILE) return;
    const size_t cell = ahead->tile->cells[ahead->column], head = b->first_head + ahead->head;
    prefetch(b->keys + cell * b->k->nb[1] + head * b->k->nb[2], row_bytes(b->dk, is_q8));
    prefetch(b->values + cell * b->v->nb[1] + head * b->v->nb[2], row_bytes(b->dv, is_q8));
    if (++ahead->head < b->heads) return;
    ahead->head = 0;
    ahead->column++;
}

// Sets scores[r][c] to the dot product of row r's query and column c's key. It prefetches as much as it reads.
INLINE void score_rows(const block *b, int head, int row, const int count, const bool is_q8, const tile *now, prefetcher *ahead,
                       float scores[][TILE]) {
    const char *keys = b->keys + head * b->k->nb[2];
    const size_t key_stride = b->k->nb[1];
    const int dk = b->dk;
    const float *queries[4];
    UNROLL for (int r = 0; r < count; r++) queries[r] = query_of(b, head, row + r);
    for (int first = 0; first < TILE; first += LANES) {
        vec dots[4][LANES];
        for (int c = 0; c < LANES; c += 2) {
            const char *key0 = keys + now->cells[first + c] * key_stride;
            const char *key1 = keys + now->cells[first + c + 1] * key_stride;
            vec sums[4][2] = {0};
            for (int d = 0; d < dk; d += LANES) {
                const vec k0 = load(key0, d, is_q8), k1 = load(key1, d, is_q8);
                UNROLL for (int r = 0; r < count; r++) {
                    sums[r][0] += k0 * *(vec *)(queries[r] + d);
                    sums[r][1] += k1 * *(vec *)(queries[r] + d);
                }
            }
            UNROLL for (int r = 0; r < count; r++) {
                dots[r][c] = sums[r][0];
                dots[r][c + 1] = sums[r][1];
            }
            UNROLL for (int i = 0; i < 2; i++) prefetch_next(b, is_q8, ahead);
        }
        UNROLL for (int r = 0; r < count; r++) *(vec *)(scores[r] + first) = lane_sums(dots[r]);
    }
}

// Turns one row's scores into weights, and updates its state's tail. Returns the factor for its earlier sums.
INLINE float softmax_row(const block *b, vec *scores, const half *mask, float *tail) {
    vec largest = splat(LOWEST), total = {0};
    for (int i = 0; i < TILE / LANES; i++) {
        scores[i] = soft_capped(b, scores[i] * b->scale) + widen(mask + i * LANES);
        largest = larger(largest, scores[i]);
    }
    const float before = tail[LARGEST];
    float now = before, sum = 0;
    for (int lane = 0; lane < LANES; lane++) now = MAX(now, largest[lane]);
    for (int i = 0; i < TILE / LANES; i++) total += scores[i] = exponential(scores[i] - now);
    for (int lane = 0; lane < LANES; lane++) sum += total[lane];
    const float factor = exponential(splat(before - now))[0];
    tail[LARGEST] = now;
    tail[TOTAL] = tail[TOTAL] * factor + sum;
    return factor;
}

// Adds the tile's weighted values to `width` vectors of each row's sums, from index `d` on.
INLINE void add_values(const block *b, int head, const int count, const bool is_q8, const int width, int d, const tile *now,
                       float weights[][TILE], const float *factors, float *states) {
    const char *values = b->values + head * b->v->nb[2];
    const size_t stride = b->v->nb[1];
    vec sums[4][4] = {0};
    for (int c = 0; c < TILE; c++) {
        const char *value = values + now->cells[c] * stride;
        UNROLL for (int i = 0; i < width; i++) {
            const vec v = load(value, d + i * LANES, is_q8);
            UNROLL for (int r = 0; r < count; r++) sums[r][i] += v * weights[r][c];
        }
    }
    UNROLL for (int r = 0; r < count; r++) {
        vec *state = (vec *)(states + r * b->state_size + d);
        UNROLL for (int i = 0; i < width; i++) state[i] = state[i] * factors[r] + sums[r][i];
    }
}

// Takes up to four rows of one head through one tile. `count` is a constant at each call, so sums stay in registers.
INLINE void attend_rows(const block *b, int head, int row, const int count, const bool is_q8, const tile *now, prefetcher *ahead,
                        float *states) {
    enum { WIDTH = REGISTERS / 8 };
    float weights[4][TILE], factors[4];
    score_rows(b, head, row, count, is_q8, now, ahead, weights);
    for (int r = 0; r < count; r++) {
        const half *mask = mask_of(b, (row + r) / b->group) + now->first_column;
        factors[r] = softmax_row(b, (vec *)weights[r], mask, states + r * b->state_size + b->dv);
    }
    int d = 0;
    for (; d + WIDTH * LANES <= b->dv; d += WIDTH * LANES) add_values(b, head, count, is_q8, WIDTH, d, now, weights, factors, states);
    for (; d < b->dv; d += LANES) add_values(b, head, count, is_q8, 1, d, now, weights, factors, states);
}

INLINE void attend_few_rows(const block *b, const bool is_q8, int first_column, int end, float *states) {
    memset(states, 0, b->heads * b->rows * b->state_size * sizeof(float));
    for (int r = 0; r < b->heads * b->rows; r++) states[r * b->state_size + b->dv + LARGEST] = LOWEST;
    tile now, next;
    for (bool more = find_tile(b, first_column, end, &next); more;) {
        now = next;
        more = find_tile(b, now.first_column + TILE, end, &next);
        prefetcher ahead = {more ? &next : NULL};
        for (int h = 0; h < b->heads; h++) {
            for (int row = 0; row < b->rows; row += 4) {
                const int head = b->first_head + h;
                float *state = states + (h * b->rows + row) * b->state_size;
                switch (b->rows - row) {
                    case 1: attend_rows(b, head, row, 1, is_q8, &now, &ahead, state); break;
                    case 2: attend_rows(b, head, row, 2, is_q8, &now, &ahead, state); break;
                    case 3: attend_rows(b, head, row, 3, is_q8, &now, &ahead, state); break;
                    default: attend_rows(b, head, row, 4, is_q8, &now, &ahead, state);
                }
            }
        }
    }
}

// ---- Many rows, as in prefill. Arithmetic is the limit. Rows lie along the lanes, so no sum runs across a vector.

// Copies a tile's keys or values as floats. Each is padded by one vector, so that they don't share a cache set.
static void widen_tile(const block *b, const struct ggml_tensor *cache, const tile *from, float *to) {
    const char *base = cache_of(b, cache) + b->first_head * cache->nb[2];
    const int size = cache->ne[0];
    for (int c = 0; c < TILE; c++) {
        const char *row = base + from->cells[c] * cache->nb[1];
        for (int d = 0; d < size; d += LANES) *(vec *)(to + c * (size + LANES) + d) = load(row, d, b->is_q8);
    }
}

static void add_mask(const block *b, int first_row, int rows, int first_column, panel *scores) {
    for (int r = 0; r < rows; r++) {
        const half *mask = mask_of(b, (first_row + r) / b->group) + first_column;
        for (int first = 0; first < TILE; first += LANES) {
            const vec amounts = widen(mask + first);
            for (int lane = 0; lane < LANES; lane++) ((float *)scores[first + lane])[r] += amounts[lane];
        }
    }
}

// Takes one panel of rows through the tile in `scratch`. `queries` are followed by the panel's state.
static void attend_panel(const block *b, int first_row, int rows, const tile *now, const thread_scratch *scratch,
                         panel *queries) {
    half unseen[TILE];
    const visibility kind = now->kind == OPEN ? OPEN : visibility_of(b, first_row, rows, now->first_column, unseen);
    if (kind == CLOSED) return;
    panel scores[TILE], factors, *sums = queries + b->dk, *tail = sums + b->dv;
    multiply_floats(TILE, scores, NULL, scratch->keys, b->dk + LANES, 1, queries, b->dk);
    for (int i = 0; b->soft_cap && i < 2 * TILE; i++) scores[i / 2][i % 2] = soft_capped(b, scores[i / 2][i % 2]);
    if (kind == MIXED) add_mask(b, first_row, rows, now->first_column, scores);
    for (int side = 0; side < 2; side++) {
        vec largest = tail[LARGEST][side], total = {0};
        for (int c = 0; c < TILE; c++) largest = larger(largest, scores[c][side]);
        for (int c = 0; c < TILE; c++) total += scores[c][side] = exponential(scores[c][side] - largest);
        factors[side] = exponential(tail[LARGEST][side] - largest);
        tail[LARGEST][side] = largest;
        tail[TOTAL][side] = tail[TOTAL][side] * factors[side] + total;
    }
    multiply_floats(b->dv, sums, factors, scratch->values, 1, b->dv + LANES, scores, TILE);
}

static void attend_many_rows(const block *b, int first_column, int end, float *states, thread_scratch *scratch) {
    const int panels = CEIL_DIV(b->rows, PANEL), size = b->dk + b->state_size;
    const char *keys = b->keys + b->first_head * b->k->nb[2], *values = b->values + b->first_head * b->v->nb[2];
    memset(scratch->rows, 0, panels * size * sizeof(panel));
    for (int r = 0; r < b->rows; r++) {
        const float *query = query_of(b, b->first_head, b->first_row + r);
        panel *own = scratch->rows + r / PANEL * size;
        for (int d = 0; d < b->dk; d++) ((float *)own[d])[r % PANEL] = query[d] * b->scale;
        ((float *)own[b->dk + b->dv + LARGEST])[r % PANEL] = LOWEST;
    }
    tile now, next;
    for (bool more = find_tile(b, first_column, end, &next); more;) {
        now = next;
        more = find_tile(b, now.first_column + TILE, end, &next);
        widen_tile(b, b->k, &now, scratch->keys);
        widen_tile(b, b->v, &now, scratch->values);
        for (int p = 0; p < panels; p++) {
            for (int c = p; more && c < TILE; c += panels) {
                prefetch(keys + next.cells[c] * b->k->nb[1], row_bytes(b->dk, b->is_q8));
                prefetch(values + next.cells[c] * b->v->nb[1], row_bytes(b->dv, b->is_q8));
            }
            const int rows = MIN(PANEL, b->rows - p * PANEL);
            attend_panel(b, b->first_row + p * PANEL, rows, &now, scratch, scratch->rows + p * size);
        }
    }
    for (int r = 0; r < b->rows; r++) {
        panel *own = scratch->rows + r / PANEL * size + b->dk;
        for (int d = 0; d < b->state_size; d++) states[r * b->state_size + d] = ((float *)own[d])[r % PANEL];
    }
}

// ---- A whole node.

// Joins a block's `parts` states, which lie `stride` floats apart, and writes its rows of the result.
// A sink is one more score, which takes weight and has no value.
static void write_result(const block *b, const float *states, int parts, size_t stride) {
    for (int r = 0; r < b->heads * b->rows; r++, states += b->state_size) {
        const int row = b->first_row + r % b->rows;
        const int query_head = (b->first_head + r / b->rows) * b->group + row % b->group;
        const float sink = b->sinks ? ((float *)b->sinks->data)[query_head] : -INFINITY;
        float largest = sink, weights[TASKS];
        for (int p = 0; p < parts; p++) largest = MAX(largest, states[p * stride + b->dv + LARGEST]);
        float total = exponential(splat(sink - largest))[0];
        for (int p = 0; p < parts; p++) {
            weights[p] = exponential(splat(states[p * stride + b->dv + LARGEST] - largest))[0];
            total += weights[p] * states[p * stride + b->dv + TOTAL];
        }
        const size_t *step = b->node->nb;
        float *out = (float *)((char *)b->node->data + query_head * step[1] + row / b->group * step[2] + b->sequence * step[3]);
        const float normalizer = total ? 1 / total : 0;
        for (int d = 0; d < b->dv; d += LANES) {
            vec sum = {0};
            for (int p = 0; p < parts; p++) sum += *(vec *)(states + p * stride + d) * weights[p];
            *(vec *)(out + d) = sum * normalizer;
        }
    }
}

// Computes one node. ggml calls it on each of its threads, and each takes tasks until none is left.
static void attend(struct ggml_tensor *node, int thread, int threads, void *user_data) {
    workspace *work = user_data;
    const custom_params *params = (custom_params *)node->op_params;
    const struct ggml_tensor *cells = node->src[5];
    block b = {.node = node, .q = node->src[0], .k = node->src[1], .v = node->src[2], .mask = node->src[3],
               .sinks = node->src[4], .scale = params->scale, .soft_cap = params->soft_cap};
    b.dk = b.k->ne[0];
    b.dv = b.v->ne[0];
    b.is_q8 = b.k->type == GGML_TYPE_Q8_0;
    b.group = b.q->ne[2] / b.k->ne[2];
    b.state_size = b.dv + STATE_TAIL;

    const int heads = b.k->ne[2], rows = b.q->ne[1] * b.group, tiles = b.mask->ne[0] / TILE;
    const bool has_few_rows = rows <= FEW_ROWS;
    const int heads_per_block = has_few_rows ? MIN(heads, BLOCK_ROWS / rows) : 1;
    const int head_blocks = CEIL_DIV(heads, heads_per_block), row_blocks = CEIL_DIV(rows, BLOCK_ROWS);
    const int blocks = b.q->ne[3] * head_blocks * row_blocks;
    const size_t part_floats = heads_per_block * MIN(rows, BLOCK_ROWS) * b.state_size;
    // A part's first tile is not prefetched, so parts grow longer as well as more numerous with the columns.
    const int most_parts = MIN((int)sqrtf(tiles), (int)(SHARED_FLOATS / part_floats) / blocks);
    const int parts = MAX(1, MIN(TASKS / blocks, most_parts));

    for (int task; thread < work->threads && (task = work->next_task++) < blocks * parts;) {
        const int index = task / parts, part = task % parts;
        b.sequence = index / (head_blocks * row_blocks);
        b.keys = cache_of(&b, b.k);
        b.values = cache_of(&b, b.v);
        b.cells = cells ? (int32_t *)((char *)cells->data + b.sequence * cells->nb[1]) : NULL;
        b.first_head = index / row_blocks % head_blocks * heads_per_block;
        b.heads = MIN(heads_per_block, heads - b.first_head);
        b.first_row = index % row_blocks * BLOCK_ROWS;
        b.rows = MIN(BLOCK_ROWS, rows - b.first_row);

        const int first_column = tiles * part / parts * TILE, end = tiles * (part + 1) / parts * TILE;
        thread_scratch *scratch = (thread_scratch *)work->scratch[thread];
        float *states = parts > 1 ? (float *)work->shared + task * part_floats : scratch->states;
        if (!has_few_rows) {
            attend_many_rows(&b, first_column, end, states, scratch);
        } else if (b.is_q8) {
            attend_few_rows(&b, true, first_column, end, states);
        } else {
            attend_few_rows(&b, false, first_column, end, states);
        }
        if (parts == 1 || ++work->counters[index] == parts) write_result(&b, states - part * part_floats, parts, part_floats);
    }
    leave_node(work, threads);
}

static bool is_covered_cache(const struct ggml_tensor *cache) {
    return (cache->type == GGML_TYPE_F16 || cache->type == GGML_TYPE_Q8_0) && cache->ne[0] % 16 == 0 && cache->ne[0] <= MAX_HEAD;
}

void replace_attention(struct ggml_tensor *node, workspace *work) {
    const struct ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    const float *theirs = (float *)node->op_params, scale = theirs[0], alibi_bias = theirs[1], soft_cap = theirs[2];
    const bool has_covered_caches = is_covered_cache(k) && is_covered_cache(v) && k->type == v->type && k->ne[2] == v->ne[2];
    const bool has_covered_mask = mask && mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 && mask->ne[0] % TILE == 0;
    if (q->type == GGML_TYPE_F32 && q->ne[1] > 0 && !alibi_bias && has_covered_caches && has_covered_mask) {
        make_custom(node, (custom_params){attend, GGML_N_TASKS_MAX, work, scale, soft_cap});
    }
}
