// Products of floats in which rows lie along the lanes, so that no sum runs across a vector.
#pragma once
#include "vectors.h"

enum {
    PANEL = 2 * LANES,          // rows
    STRIP = REGISTERS / 8 + 4,  // results of a product that stay in registers, two vectors each
};

typedef vec panel[2];  // one number for each of PANEL rows

// For `count` values of i: out[i] = out[i] * factors + the sum over j of scalars[i * i_step + j * j_step] * panels[j].
// With no `factors`, the old out[i] is dropped.
INLINE void multiply_strip(const int count, panel *out, const vec *factors, const float *scalars, int i_step, int j_step,
                           panel *panels, int length) {
    panel sums[STRIP] = {0};
    for (int j = 0; j < length; j++) {
        UNROLL for (int i = 0; i < count; i++) {
            const vec scalar = splat(scalars[i * i_step + j * j_step]);
            sums[i][0] += scalar * panels[j][0];
            sums[i][1] += scalar * panels[j][1];
        }
    }
    UNROLL for (int i = 0; i < count; i++) {
        UNROLL for (int side = 0; side < 2; side++) {
            if (factors) sums[i][side] += out[i][side] * factors[side];
            out[i][side] = sums[i][side];
        }
    }
}

// The same for any `count`.
INLINE void multiply_floats(int count, panel *out, const vec *factors, const float *scalars, int i_step, int j_step,
                     panel *panels, int length) {
    int i = 0;
    for (; i + STRIP <= count; i += STRIP)
        multiply_strip(STRIP, out + i, factors, scalars + i * i_step, i_step, j_step, panels, length);
    for (; i + 2 <= count; i += 2) multiply_strip(2, out + i, factors, scalars + i * i_step, i_step, j_step, panels, length);
    if (i < count) multiply_strip(1, out + i, factors, scalars + i * i_step, i_step, j_step, panels, length);
}
