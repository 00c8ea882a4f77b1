// What all kernels share. No CUDA header is included, so NVRTC needs no toolkit beside it.
// THREADS, the size of every block, and the other capitalised names come from the launchers.
#pragma once

// Left to itself, ptxas spills a register now and then to fit one more block on a multiprocessor.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 3)

using Index = long long;
using Bits = unsigned long long;

constexpr int WARP = 32;

// LANES neighbouring threads of a warp that work on one thing. Its reductions pair lanes in a
// fixed order, so they repeat to the bit, and they leave the result in every lane.
template <int LANES>
struct Team {
    int lane = threadIdx.x % LANES;
    Index number = Index(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
    unsigned mask = (0xFFFFFFFFu >> (WARP - LANES)) << (threadIdx.x % WARP / LANES * LANES);

    template <class Value, class Combine>
    __device__ Value reduce(Value value, Combine combine) const {
#pragma unroll
        for (int distance = LANES / 2; distance > 0; distance /= 2) {
            value = combine(value, __shfl_xor_sync(mask, value, distance));
        }
        return value;
    }

    template <class Value>
    __device__ Value sum(Value value) const {
        return reduce(value, [](Value a, Value b) { return a + b; });
    }

    __device__ int least(int value) const {
        return reduce(value, [](int a, int b) { return a < b ? a : b; });
    }
};

__device__ inline Index lesser(Index a, Index b) { return a < b ? a : b; }

// A label's logit, or -inf if it is an API's mark for a token that it did not list: see rows.py.
template <class Value>
__device__ inline Value listed(Value logit, Value peak) {
    return logit <= -9984 && peak > -700 && peak < 700 ? -Value(__uint_as_float(0x7F800000u)) : logit;
}

// The number of ascending cuts that are below a position.
__device__ inline Index count_below(const double* cuts, Index count, double position) {
    Index low = 0, high = count;
    while (low < high) {
        const Index middle = (low + high) / 2;
        if (cuts[middle] < position) low = middle + 1; else high = middle;
    }
    return low;
}
