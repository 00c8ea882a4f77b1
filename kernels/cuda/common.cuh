// What all kernels share. No CUDA header is included, so NVRTC needs no toolkit beside it.
// THREADS, the size of every block, and the other capitalised names come from the launchers.
#pragma once

// Left to itself, ptxas spills a register now and then to fit one more block on a multiprocessor.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 3)

using Index = long long;

constexpr int WARP = 32;

// LANES neighbouring threads of a warp that work on one thing. Its reductions pair lanes in a
// fixed order, so they repeat to the bit, and they leave the result in every lane.
template <int LANES>
struct Team {
    int lane = threadIdx.x % LANES;
    Index number = Index(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
    unsigned mask = (0xFFFFFFFFu >> (WARP - LANES)) << (threadIdx.x % WARP / LANES * LANES);

    template <class Value>
    __device__ Value partner(Value value, int distance) const {
        return __shfl_xor_sync(mask, value, distance);
    }

    template <class Value>
    __device__ Value sum(Value value) const {
#pragma unroll
        for (int distance = LANES / 2; distance > 0; distance /= 2) {
            value += partner(value, distance);
        }
        return value;
    }
};

__device__ inline Index lesser(Index a, Index b) { return a < b ? a : b; }
