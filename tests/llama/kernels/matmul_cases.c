// Random products, against weights that are unpacked one at a time.
#include "cases.h"

static const struct { enum ggml_type type; int weights, bytes, scale_offsets[2]; } TYPES[] = {
    {GGML_TYPE_Q4_0, 32, 18, {0, 0}},   {GGML_TYPE_Q5_0, 32, 22, {0, 0}},   {GGML_TYPE_Q8_0, 32, 34, {0, 0}},
    {GGML_TYPE_Q4_K, 256, 144, {0, 2}}, {GGML_TYPE_Q5_K, 256, 176, {0, 2}}, {GGML_TYPE_Q6_K, 256, 210, {208, 208}},
    {GGML_TYPE_F16, 32, 64},
};

static double weight_at(enum ggml_type type, const uint8_t *block, int i) {
    const int group = i / 32, within = i % 32;
    if (type == GGML_TYPE_F16) return half_at(block + 2 * i);
    if (type == GGML_TYPE_Q8_0) return half_at(block) * (int8_t)block[2 + i];
    if (type == GGML_TYPE_Q4_0) return half_at(block) * ((block[2 + i % 16] >> i / 16 * 4 & 15) - 8);
    if (type == GGML_TYPE_Q5_0) return half_at(block) * ((block[6 + i % 16] >> i / 16 * 4 & 15) + 16 * (block[2 + i / 8] >> i % 8 & 1) - 16);
    if (type == GGML_TYPE_Q6_K) {
        const int low = block[i / 128 * 64 + i % 64] >> i % 128 / 64 * 4 & 15, high = block[128 + i / 128 * 32 + within] >> group % 4 * 2 & 3;
        return half_at(block + 208) * (int8_t)block[192 + i / 16] * (low + 16 * high - 32);
    }
    const uint8_t *packed = block + 4, *nibbles = block + (type == GGML_TYPE_Q5_K ? 48 : 16);
    const int scale = group < 4 ? packed[group] & 63 : (packed[group + 4] & 15) + 16 * (packed[group - 4] >> 6);
    const int minimum = group < 4 ? packed[group + 4] & 63 : (packed[group + 4] >> 4) + 16 * (packed[group] >> 6);
    const int fifth_bit = type == GGML_TYPE_Q5_K && block[16 + within] >> group & 1;
    return half_at(block) * scale * ((nibbles[group / 2 * 32 + within] >> group % 2 * 4 & 15) + 16 * fifth_bit) - half_at(block + 2) * minimum;
}

static struct ggml_tensor matrix(enum ggml_type type, int columns, int rows, size_t row_bytes) {
    return (struct ggml_tensor){.type = type, .ne = {columns, rows, 1, 1}, .nb = {4, row_bytes, row_bytes * rows, row_bytes * rows},
                                .data = malloc(row_bytes * rows)};
}

static bool check_case(int number, workspace *work) {
    const __typeof__(TYPES[0]) kind = TYPES[number % 7];
    const int blocks = ONE_OF(1, 2, 3, 7), columns = blocks * kind.weights, rows = ONE_OF(32, 33, 47, 64, 301);
    const int tokens = ONE_OF(1, 1, 2, 3, 5, 8, 17, 128, 131, 260) + (kind.type == GGML_TYPE_F16 ? 3 : 0);
    const bool is_extreme = !below(3);  // the largest products, which would overflow a 16-bit sum
    struct ggml_tensor weights = matrix(kind.type, columns, rows, blocks * kind.bytes);
    struct ggml_tensor input = matrix(GGML_TYPE_F32, columns, tokens, 4 * (columns + ONE_OF(0, 5)));
    struct ggml_tensor node = matrix(GGML_TYPE_F32, rows, tokens, 4 * rows);
    for (uint8_t *block = weights.data; block < (uint8_t *)weights.data + weights.nb[2]; block += kind.bytes) {
        for (int i = 0; i < kind.bytes; i++) block[i] = is_extreme ? (kind.type == GGML_TYPE_Q8_0 ? 128 : 255) : below(256);
        for (int i = 0; i < 2; i++) memcpy(block + kind.scale_offsets[i], &(half){below(4) ? random_half() : below(1024)}, 2);
        for (int i = 0; kind.type == GGML_TYPE_F16 && i < 32; i++) ((half *)block)[i] = random_half();
    }
    // Each group of activations is made of whole steps, up to 127, so that rounding them loses nothing.
    for (int t = 0; t < tokens; t++) {
        for (int first = 0; first < columns; first += 32) {
            float *group = (float *)((char *)input.data + t * input.nb[1]) + first;
            const float step = ONE_OF(0, 1, -1, 3, 70) / 512.f;
            for (int i = 0; i < 32; i++) group[i] = step * (is_extreme ? 127 : below(255) - 127);
            group[below(32)] = step * 127;
        }
    }
    node.op = GGML_OP_MUL_MAT;
    node.src[0] = &weights;
    node.src[1] = &input;
    const char *fault = compute(&node, work);

    for (int sample = 0; sample < 200 && !fault; sample++) {
        const int t = sample % 4 ? below(tokens) : tokens - 1, row = sample % 3 ? below(rows) : rows - 1;
        double sum = 0, magnitude = 0;
        for (int i = 0; i < columns; i++) {
            const uint8_t *block = (uint8_t *)weights.data + row * weights.nb[1] + i / kind.weights * kind.bytes;
            const double product = weight_at(kind.type, block, i % kind.weights) * ((float *)((char *)input.data + t * input.nb[1]))[i];
            sum += product;
            magnitude += fabs(product);
        }
        if (!(fabs(((float *)node.data)[t * rows + row] - sum) <= 1e-5 * magnitude)) fault = "a result is wrong";
    }
    free(weights.data);
    free(input.data);
    free(node.data);
    if (fault) printf("case %d: %s; type %d columns %d rows %d tokens %d\n", number, fault, kind.type, columns, rows, tokens);
    return !fault;
}
