// Keeping each model's most confident errors, under the keys that ../errors.py defines.
#pragma once
#include "keys.cuh"

constexpr int DOUBT_BITS = 26, DROPPED_BITS = 4, ROW_BITS = 36;

struct Errors {
    Index* kept;  // [models, count], descending
    Index count;
    bool is_of_class_1;

    // Each place keeps the greater of two keys and hands the lesser on, so any order ends alike.
    __device__ void add(const Keys& keys, Index row, double confidence, bool outcome) const {
        const double doubt = outcome ? confidence : 1 - confidence;
        const int model = keys.slice(0, row);
        if (!count || model < 0 || (is_of_class_1 ? !(doubt < 0.5) : outcome)) return;
        const Index sureness = (1 << DOUBT_BITS) - 1 - (__float_as_uint(float(fabs(doubt))) >> DROPPED_BITS);
        const Index earliness = (1ll << ROW_BITS) - 1 - keys.number(row);
        Index key = sureness << (ROW_BITS + 1) | earliness << 1 | outcome;
        Index* own = kept + model * count;
        const volatile Index* latest = own;  // the L1 cache may hold less than other blocks have stored
        if (key <= own[count - 1] || key <= latest[count - 1]) return;
        for (Index place = 0; place < count && key; ++place) {
            if (key > latest[place]) key = lesser(key, atomicMax(own + place, key));
        }
    }
};
