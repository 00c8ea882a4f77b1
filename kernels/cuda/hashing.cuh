// The hashes of cpu/hashing.py.
#pragma once
#include "common.cuh"

__device__ inline Bits mix(Bits value) {
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9ull;
    value = (value ^ (value >> 27)) * 0x94D049BB133111EBull;
    return value ^ (value >> 31);
}

__device__ inline Bits seeded_hash(Index key, Index seed) {
    constexpr Bits GOLDEN = 0x9E3779B97F4A7C15ull;
    return mix(mix(Bits(seed) + GOLDEN) + Bits(key) * GOLDEN);
}

// One of 0..count - 1.
__device__ inline Index part_of(Index key, Index seed, Index count) {
    return (seeded_hash(key, seed) >> 32) * Bits(count) >> 32;
}
