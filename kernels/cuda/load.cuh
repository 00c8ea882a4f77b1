// Logits of the type STORED, read 16 aligned bytes at a time and widened to the working type.
#pragma once
#include "common.cuh"

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
using float32 = float;
using float64 = double;

__device__ inline float widen(float16 stored) {
#ifdef __CUDACC_RTC__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored.bits));
    return value;
#else
    return __half2float(stored.bits);
#endif
}
__device__ inline float widen(bfloat16 stored) { return __uint_as_float(unsigned(stored.bits) << 16); }
__device__ inline float widen(float stored) { return stored; }
__device__ inline double widen(double stored) { return stored; }

using Stored = STORED;
using Real = decltype(widen(Stored{}));

__device__ inline Real infinity() { return __uint_as_float(0x7F800000u); }

__device__ inline void mask_out(float16& stored) { stored.bits = 0xFC00; }
__device__ inline void mask_out(bfloat16& stored) { stored.bits = 0xFF80; }
__device__ inline void mask_out(Real& stored) { stored = -infinity(); }

constexpr int WINDOW = 16 / sizeof(Stored);

struct alignas(16) Window { Stored values[WINDOW]; };

// Consecutive logits, seen through the aligned windows that overlap them. The span may begin and
// end anywhere: only its first and last window are read an element at a time.
struct Span {
    const Stored* data;
    int size;

    // The index of a window's first element, which for window 0 may be negative.
    __device__ int first_of(int window) const {
        return window * WINDOW - int(reinterpret_cast<unsigned long long>(data) % 16 / sizeof(Stored));
    }

    // Every `stride`-th window from one on. All loads are issued before any is used, so that their
    // latencies overlap. What lies outside the span is not touched, and reads as -inf.
    template <int COUNT>
    __device__ void load(Window (&loaded)[COUNT], int window, int stride) const {
        const int start = first_of(window);
        const uint4* aligned = reinterpret_cast<const uint4*>(data + start);
#pragma unroll
        for (int turn = 0; turn < COUNT; ++turn) {
            const int first = start + turn * stride * WINDOW;
#pragma unroll
            for (int place = 0; place < WINDOW; ++place) mask_out(loaded[turn].values[place]);
            uint4 bytes;
            memcpy(&bytes, &loaded[turn], sizeof(bytes));
            if (first >= 0 && first + WINDOW <= size) bytes = aligned[turn * stride];
            memcpy(&loaded[turn], &bytes, sizeof(bytes));
        }
        if (first_of(0) == 0 && size % WINDOW == 0) return;
#pragma unroll
        for (int turn = 0; turn < COUNT; ++turn) {
            const int first = start + turn * stride * WINDOW;
            if (first >= size || (first >= 0 && first + WINDOW <= size)) continue;
#pragma unroll
            for (int place = 0; place < WINDOW; ++place) {
                if (first + place >= 0 && first + place < size) loaded[turn].values[place] = data[first + place];
            }
        }
    }
};
