// The Signs of rows.py, which say whether predictions are what they are read as.
#pragma once
#include "probabilities.cuh"
#include "tables.cuh"

enum Sign { RISING, IMPROBABLE, NEAR_ZERO, MOSTLY_HIGH };

// One thread looks at one row. The first few rows nearly always settle it, and the others return.
__device__ __noinline__ void note_signs(Index* signs, const Stored* row, int width, bool are_probabilities) {
    const auto note = [signs](Sign sign, bool is_seen) {
        if (is_seen && !signs[sign]) atomicMax(signs + sign, Index(1));
    };
    if (signs[RISING] && signs[IMPROBABLE]) return;
    if (width == 1) {
        const Real logit = widen(row[0]);
        note(RISING, are_probabilities || logit > 0);
        note(IMPROBABLE, are_probabilities || !(logit >= 0 && logit <= 1));
        note(NEAR_ZERO, logit > -0.05);
        add_to(signs + MOSTLY_HIGH, logit > -1.5 ? 1 : -1);
        return;
    }
    bool rises = false, is_improbable = are_probabilities;
    double total = 0;
    for (int index = 0; index < width && !(rises && is_improbable); ++index) {
        const Real value = widen(row[index]);
        rises |= index && value > widen(row[index - 1]);
        is_improbable |= value < 0;
        total += value;
    }
    note(RISING, rises);
    note(IMPROBABLE, is_improbable || !(fabs(total - 1) < MOST_ROUNDING));
}
