// Probabilities: whether they are valid, their scores as they are stated, and their logarithms.
// cpu/probabilities.py is its twin.
#pragma once
#include "load.cuh"

constexpr double RANGE_SLACK = 1e-4, MOST_ROUNDING = 0.03, BFLOAT16_EPS = 0x1p-7;  // as in rows.py

// The rest of Predictions.
struct Reading {
    bool are_probabilities, positive, has_classes, is_checked;
    double least_log, sum_slack;
};

struct Stated {
    double confidence;
    Real nll, brier;
    int top;  // the first of the likeliest classes
    bool valid;
};

__device__ inline Real clamped(Real stored) { return stored > 1 ? 1 : stored > 0 ? stored : 0; }
__device__ inline bool is_outside(Real stored) { return stored < Real(-RANGE_SLACK) || stored > Real(1 + RANGE_SLACK); }

// What temperatures see of a probability. Padding is no class, so it is not raised to the least.
// Inlined once for each of a thread's classes, it would spill registers.
__device__ __noinline__ Real as_logit(Real stored, Real least_log) {
    return stored == -infinity() ? stored : fmax(log(clamped(stored)), least_log);
}

__device__ inline Stated read_binary(Real stored, int label, const Reading& reading) {
    const Real chance = clamped(stored), miss = label == 1 ? chance - 1 : chance;
    const double confidence = reading.positive || chance >= Real(0.5) ? chance : 1 - double(chance);
    const Real nll = 0 - (label == 1 ? log(chance) : log1p(-chance));
    return {confidence, nll, miss * miss, chance > Real(0.5), stored == stored && !is_outside(stored)};
}

// Whether a row is this far from 1 as it was rounded to bfloat16 or in print, and then stored.
template <int LANES>
__device__ bool was_rounded(const Team<LANES>& team, Span row, double off) {
#pragma unroll 1
    for (int steps = 100; steps <= 10000; steps *= 10) {
        int unprinted = 0;
        for (int index = team.lane; index < row.size; index += LANES) {
            const double scaled = double(widen(row.data[index])) * steps;
            unprinted += !(fabs(scaled - rint(scaled)) < 1e-3);
        }
        if (!team.sum(unprinted) && off <= fmin(0.5 * row.size / steps, MOST_ROUNDING) + 1e-6) return true;
    }
    int finer = 0;
    for (int index = team.lane; index < row.size; index += LANES) {
        const Real stored = widen(row.data[index]);
        finer += float(stored) != stored || __float_as_uint(float(stored)) & 0xFFFF;
    }
    return !team.sum(finer) && off <= BFLOAT16_EPS;
}

template <int LANES>
__device__ Stated read_vector(const Team<LANES>& team, Span row, int label, const Reading& reading) {
    Real own_best = -1;
    int own_top = row.size, faults = 0;
    double total = 0, squares = 0;
    for (int index = team.lane; index < row.size; index += LANES) {
        const Real stored = widen(row.data[index]), chance = clamped(stored);
        faults += stored != stored || (!reading.is_checked && is_outside(stored));
        if (chance > own_best) own_best = chance, own_top = index;
        total += stored;
        if (index != label) squares += double(chance) * chance;
    }
    const Real best = team.reduce(own_best, [](Real a, Real b) { return fmax(a, b); });
    const int top = team.least(own_best == best ? own_top : row.size);
    const double off = fabs(team.sum(total) - 1), brier = team.sum(squares);
    const bool valid =
        !team.sum(faults) && (reading.is_checked || off <= reading.sum_slack || was_rounded(team, row, off));
    const Real of_label = clamped(widen(row.data[label]));
    const double confidence = reading.positive ? clamped(widen(row.data[1])) : best, miss = 1 - double(of_label);
    return {confidence, 0 - log(of_label), Real(brier + miss * miss), top, valid};
}
