// Multiplies quantized or F16 weights, as the file has them, with the activations of any number of tokens. For x86 only.
//
// llama.cpp's own kernels either unpack the weights again for every few tokens, or need a repacked copy of them. Here
// the weights of LANES rows are transposed as they are read, so that each lane has one row, and then stay in registers
// while all the tokens pass. So no sum runs across a vector, and a few more tokens cost little more than one.
//
// A *group* is 32 weights of a row, or 32 activations of a token, as 8-bit integers with a scale. A *panel* is two
// vectors of rows. Each result is summed in one order, so it is the same in any batch and on any number of threads.
#include "kernels.h"

#ifdef __x86_64__
#include "integers.h"
#include "panels.h"

enum {
    GROUP = 32,
    F16_COLUMNS = 128,  // of a panel, that are widened at once
    MIN_F16_TOKENS = 4, // with fewer, transposing F16 weights does not pay
    MAX_TOKENS = 128,   // that pass a panel at once; their sums fit the first-level cache
};

// activation[i] = scale * quants[i]. The sums are of activations: all 32, and each 16.
typedef struct {
    int32_t quants[GROUP / 4];
    float scale, sum, half_sums[2];
} activation_group;

// weight[i] = scale * quants[i] + offset, with a row in each lane. Only Q6_K has a scale and an offset for each half.
typedef struct {
    _Alignas(64) ivec quants[GROUP / 4];
    vec scales[2], offsets[2];
} weight_group;

// ---- The quantization types, as ggml-common.h lays them out. `block` is that of the first of LANES rows.

// d, then 16 bytes whose low nibbles are the first half of the weights.
INLINE void unpack_q4_0(const char *block, size_t stride, weight_group *out) {
    ivec head[4], bytes[4];
    transpose(block, stride, head);
    transpose(block + 2, stride, bytes);
    UNROLL for (int i = 0; i < 8; i++) out->quants[i] = bit_field(bytes[i % 4], i / 4 * 4, 4);
    out->scales[0] = low_half_float(head[0]);
    out->offsets[0] = out->scales[0] * -8;
}

// d, then 32 fifth bits, then nibbles as in Q4_0.
INLINE void unpack_q5_0(const char *block, size_t stride, weight_group *out) {
    ivec head[4], bytes[4];
    transpose(block, stride, head);
    transpose(block + 6, stride, bytes);
    UNROLL for (int i = 0; i < 8; i++) {
        const ivec four_bits = (i < 4 ? head[0] >> (16 + 4 * i) : head[1] >> (4 * i - 16)) & 15;
        const ivec one_in_each_byte = four_bits * 0x204081 & 0x01010101;
        out->quants[i] = bit_field(bytes[i % 4], i / 4 * 4, 4) | one_in_each_byte << 4;
    }
    out->scales[0] = low_half_float(head[0]);
    out->offsets[0] = out->scales[0] * -16;
}

// d, then 32 signed bytes. VNNI takes unsigned weights, so for it they are raised by 128.
INLINE void unpack_q8_0(const char *block, size_t stride, weight_group *out) {
    ivec head[4];
    transpose(block, stride, head);
    transpose(block + 2, stride, out->quants);
    transpose(block + 18, stride, out->quants + 4);
    out->scales[0] = low_half_float(head[0]);
    out->offsets[0] = out->scales[0] * (HAS_VNNI ? -128.f : 0.f);
    UNROLL for (int i = 0; HAS_VNNI && i < 8; i++) out->quants[i] ^= (int32_t)0x80808080;
}

// What the 8 groups of a K-quant block share. Each part is read with the first group that needs it.
typedef struct {
    _Alignas(64) ivec scales[4], upper_bits[8], nibbles[2][8];
    vec d, dmin;
} k_block;

// Q4_K and Q5_K: d, dmin, a 6-bit scale and minimum for each group, Q5_K's fifth bits, and nibbles for two groups at a time.
INLINE void unpack_q4_q5_k(const char *block, size_t stride, const bool has_fifth_bits, const int g, k_block *k, weight_group *out) {
    if (g == 0) {
        ivec head[4];
        transpose(block, stride, head);
        k->d = low_half_float(head[0]);
        k->dmin = low_half_float(head[0] >> 16);
        k->scales[0] = bit_field(head[1], 0, 6);  // of groups 0 to 3, and then of 4 to 7. The minimums follow.
        k->scales[1] = bit_field(head[3], 0, 4) | bit_field(head[1], 6, 2) << 4;
        k->scales[2] = bit_field(head[2], 0, 6);
        k->scales[3] = bit_field(head[3], 4, 4) | bit_field(head[2], 6, 2) << 4;
        if (has_fifth_bits) transpose_32(block + 16, stride, k->upper_bits);
    }
    if (g % 2 == 0) transpose_32(block + (has_fifth_bits ? 48 : 16) + 16 * g, stride, k->nibbles[0]);
    UNROLL for (int i = 0; i < 8; i++) {
        out->quants[i] = bit_field(k->nibbles[0][i], g % 2 * 4, 4);
        if (has_fifth_bits) out->quants[i] |= bit_field(k->upper_bits[i], g, 1) << 4;
    }
    out->scales[0] = k->d * to_floats(signed_byte(k->scales[g / 4], g % 4));
    out->offsets[0] = -k->dmin * to_floats(signed_byte(k->scales[2 + g / 4], g % 4));
}

// Q6_K: 128 bytes of nibbles and 64 of upper bit pairs, each for four groups at a time, a scale for each half group, and d.
INLINE void unpack_q6_k(const char *block, size_t stride, const int g, k_block *k, weight_group *out) {
    if (g == 0) {
        ivec tail[4];
        transpose(block + 192, stride, k->scales);
        transpose(block + 194, stride, tail);
        k->d = low_half_float(tail[3] >> 16);
    }
    if (g % 4 == 0) transpose_32(block + 128 + 8 * g, stride, k->upper_bits);
    if (g % 4 < 2) transpose_32(block + g / 4 * 64 + g % 2 * 32, stride, k->nibbles[g % 2]);
    UNROLL for (int i = 0; i < 8; i++)
        out->quants[i] = bit_field(k->nibbles[g % 2][i], g % 4 / 2 * 4, 4) | bit_field(k->upper_bits[i], g % 4 * 2, 2) << 4;
    UNROLL for (int half = 0; half < 2; half++) {
        out->scales[half] = k->d * to_floats(signed_byte(k->scales[g / 2], g % 2 * 2 + half));
        out->offsets[half] = out->scales[half] * -32;
    }
}

// Unpacks group `g` of a block. The groups must be asked for in order.
INLINE void unpack(const enum ggml_type type, const char *block, size_t stride, const int g, k_block *k, weight_group *out) {
    if (type == GGML_TYPE_Q4_0) unpack_q4_0(block, stride, out);
    if (type == GGML_TYPE_Q5_0) unpack_q5_0(block, stride, out);
    if (type == GGML_TYPE_Q8_0) unpack_q8_0(block, stride, out);
    if (type == GGML_TYPE_Q4_K || type == GGML_TYPE_Q5_K) unpack_q4_q5_k(block, stride, type == GGML_TYPE_Q5_K, g, k, out);
    if (type == GGML_TYPE_Q6_K) unpack_q6_k(block, stride, g, k, out);
}

// ---- Products.

// Returns `sum` plus the products of one group of weights and one of activations.
INLINE vec add_products(vec sum, const weight_group *w, const activation_group *a, const int bits) {
    const int parts = bits == 6 ? 2 : 1, length = GROUP / 4 / parts;
    UNROLL for (int part = 0; part < parts; part++) {
        const ivec dots = dot_bytes(w->quants + part * length, a->quants + part * length, length, bits);
        sum += w->offsets[part] * (parts == 1 ? a->sum : a->half_sums[part]);
        sum += to_floats(dots) * (w->scales[part] * a->scale);
    }
    return sum;
}

// Sums the products of `sides` vectors of rows. `activations` are by group, then by token. With each group it prefetches
// as many bytes from `next` on, since the memory is fastest when it is asked at an even pace.
INLINE void multiply_rows(const enum ggml_type type, const int bits, const int block_groups, const int block_bytes, const int sides,
                          const struct ggml_tensor *weights, const char *rows, const char *next,
                          const activation_group *activations, int tokens, vec *restrict sums) {
    const size_t stride = weights->nb[1], group_bytes = LANES * block_bytes / block_groups;
    for (const char *block = rows; block < rows + stride; block += block_bytes) {
        k_block shared[2];
        UNROLL for (int g = 0; g < block_groups; g++) {
            weight_group groups[2];
            UNROLL for (int side = 0; side < sides; side++, next += group_bytes) {
                prefetch(next, group_bytes);
                unpack(type, block + side * LANES * stride, stride, g, &shared[side], &groups[side]);
            }
            for (int t = 0; t < tokens; t++, activations++) {
                UNROLL for (int side = 0; side < sides; side++)
                    sums[2 * t + side] = add_products(sums[2 * t + side], &groups[side], activations, bits);
            }
        }
    }
}

// Sums one panel's products. Two vectors of rows overflow 16 registers, which only several tokens make up for.
INLINE void multiply_panel(const enum ggml_type type, const int bits, const int block_groups, const int block_bytes,
                           const struct ggml_tensor *weights, const char *rows, const char *next,
                           const activation_group *activations, int tokens, panel *restrict sums) {
    if (REGISTERS == 16 && tokens == 1) {
        for (size_t side = 0, offset = 0; side < 2; side++, offset += LANES * weights->nb[1])
            multiply_rows(type, bits, block_groups, block_bytes, 1, weights, rows + offset, next + offset, activations, 1, sums[0] + side);
    } else {
        multiply_rows(type, bits, block_groups, block_bytes, 2, weights, rows, next, activations, tokens, sums[0]);
    }
}

// Each covered type, with its bits, and the groups and bytes of its block.
#define FOR_EACH_TYPE(X) \
    X(Q4_0, 4, 1, 18) X(Q5_0, 5, 1, 22) X(Q8_0, 8, 1, 34) X(Q4_K, 4, 8, 144) X(Q5_K, 5, 8, 176) X(Q6_K, 6, 8, 210)

typedef void panel_function(const struct ggml_tensor *, const char *, const char *, const activation_group *, int, panel *);
#define DEFINE_FUNCTION(type, ...) \
    static void multiply_##type(const struct ggml_tensor *weights, const char *rows, const char *next, \
                                const activation_group *activations, int tokens, panel *restrict sums) { \
        multiply_panel(GGML_TYPE_##type, __VA_ARGS__, weights, rows, next, activations, tokens, sums); \
    }
#define LIST_FUNCTION(type, ...) [GGML_TYPE_##type] = multiply_##type,
FOR_EACH_TYPE(DEFINE_FUNCTION)
static panel_function *const PANEL_FUNCTIONS[GGML_TYPE_COUNT] = {FOR_EACH_TYPE(LIST_FUNCTION)};

// Sums one panel's products for F16 weights, which are widened to floats. The activations stay as they are.
static void multiply_f16(const struct ggml_tensor *weights, const char *rows, const char *next, const float *activations,
                         int token_step, int tokens, panel *restrict sums) {
    const panel ones = {splat(1), splat(1)};
    for (int first = 0; first < weights->ne[0]; first += F16_COLUMNS) {
        const int count = MIN(F16_COLUMNS, weights->ne[0] - first);
        _Alignas(64) panel columns[F16_COLUMNS];
        for (int column = 0; column < count; column += 8) {
            UNROLL for (int side = 0; side < 2; side++, next += 16 * LANES) {
                ivec pairs[4];
                prefetch(next, 16 * LANES);
                transpose(rows + side * LANES * weights->nb[1] + 2 * (first + column), weights->nb[1], pairs);
                UNROLL for (int i = 0; i < 8; i++) columns[column + i][side] = low_half_float(pairs[i / 2] >> i % 2 * 16);
            }
        }
        multiply_floats(tokens, sums, ones, activations + first, token_step, 1, columns, count);
    }
}

// ---- A whole node.

static void quantize_group(const float *from, activation_group *out) {
    const vec *values = (const vec *)from;
    vec magnitudes = {0};
    for (int i = 0; i < GROUP / LANES; i++) magnitudes = larger(magnitudes, larger(values[i], -values[i]));
    const float largest = largest_lane(magnitudes), inverse = largest > 1e-30f ? 127 / largest : 0;
    for (int i = 0; i < GROUP / LANES; i++) round_to_bytes(values[i] * inverse, (int8_t *)out->quants + i * LANES);
    out->scale = largest / 127;
    for (int half = 0; half < 2; half++) out->half_sums[half] = out->scale * sum_16_bytes((int8_t *)out->quants + 16 * half);
    out->sum = out->half_sums[0] + out->half_sums[1];
}

// Quantizes one token's activations into its run of MAX_TOKENS, within which they lie by group and then by token.
static void quantize_token(const struct ggml_tensor *input, int token, int tokens, activation_group *all) {
    const int groups = input->ne[0] / GROUP, first = token / MAX_TOKENS * MAX_TOKENS, run = MIN(MAX_TOKENS, tokens - first);
    const float *from = (float *)((char *)input->data + token * input->nb[1]);
    activation_group *out = all + (size_t)first * groups + token - first;
    for (int g = 0; g < groups; g++) quantize_group(from + g * GROUP, out + g * run);
}

static int tokens_of(const struct ggml_tensor *input) { return input->ne[1] * input->ne[2] * input->ne[3]; }

// Returns the weights of the panel at `row`. The last panel ends with the last row, so it may repeat rows of the one before.
static const char *panel_at(const struct ggml_tensor *weights, int row) {
    return (char *)weights->data + MIN(row, weights->ne[1] - PANEL) * weights->nb[1];
}

// Computes one node. ggml calls it on each of its threads, which first share out the tokens to quantize, and then the
// tasks: one panel for one run of tokens. A thread takes each task one turn early, so that it can prefetch the panel.
static void multiply(struct ggml_tensor *node, int thread, int threads, void *user_data) {
    workspace *work = user_data;
    const struct ggml_tensor *weights = node->src[0], *input = node->src[1];
    const int tokens = tokens_of(input), rows = weights->ne[1], groups = weights->ne[0] / GROUP;
    const int panels = CEIL_DIV(rows, PANEL), tasks = CEIL_DIV(tokens, MAX_TOKENS) * panels;
    const bool is_f16 = weights->type == GGML_TYPE_F16;
    activation_group *activations = (activation_group *)work->shared;

    atomic_int *taken = &work->counters[0], *quantized = &work->counters[1];
    if (!is_f16) {
        for (int token; (token = (*taken)++) < tokens; ++*quantized) quantize_token(input, token, tokens, activations);
        while (*quantized < tokens) _mm_pause();
    }

    for (int task = work->next_task++, next; task < tasks; task = next) {
        next = work->next_task++;
        const int first_token = task / panels * MAX_TOKENS, count = MIN(MAX_TOKENS, tokens - first_token);
        const int row = task % panels * PANEL, next_row = next < tasks ? next % panels * PANEL : row;
        _Alignas(64) panel sums[MAX_TOKENS];
        memset(sums, 0, count * sizeof sums[0]);
        const char *own = panel_at(weights, row), *ahead = panel_at(weights, next_row);
        if (is_f16) {
            const size_t step = input->nb[1] / sizeof(float);
            multiply_f16(weights, own, ahead, (float *)input->data + first_token * step, step, count, sums);
        } else {
            PANEL_FUNCTIONS[weights->type](weights, own, ahead, activations + (size_t)first_token * groups, count, sums);
        }
        const int own_rows = MIN(PANEL, rows - row);
        for (int t = 0; t < count; t++) {
            float *out = (float *)node->data + (size_t)(first_token + t) * rows + row;
            memcpy(out, (float *)sums[t] + PANEL - own_rows, own_rows * sizeof(float));
        }
    }
    leave_node(work, threads);
}

// Returns whether a tensor is rows of floats, one for each token, at even distances.
static bool has_even_rows(const struct ggml_tensor *tensor) {
    return tensor->type == GGML_TYPE_F32 && tensor->nb[0] == sizeof(float) &&
           (tensor->ne[2] == 1 || tensor->nb[2] == tensor->nb[1] * tensor->ne[1]) && tensor->ne[3] == 1;
}

void replace_matmul(struct ggml_tensor *node, workspace *work) {
    const struct ggml_tensor *weights = node->src[0], *input = node->src[1];
    const size_t tokens = tokens_of(input), activation_bytes = tokens * (input->ne[0] / GROUP) * sizeof(activation_group);
    const bool has_covered_type = weights->type == GGML_TYPE_F16
                                      ? tokens >= MIN_F16_TOKENS && weights->ne[0] % 8 == 0
                                      : PANEL_FUNCTIONS[weights->type] && tokens > 0 && activation_bytes <= SHARED_BYTES;
    // A weight that the engine has repacked has an `extra`.
    const bool is_plain_matrix = weights->ne[1] >= PANEL && weights->ne[2] * weights->ne[3] == 1 && !weights->view_src && !weights->extra;
    if (has_covered_type && is_plain_matrix && has_even_rows(input)) make_custom(node, (custom_params){multiply, GGML_N_TASKS_MAX, work});
}

#else
void replace_matmul(struct ggml_tensor *node, workspace *work) {}
#endif
