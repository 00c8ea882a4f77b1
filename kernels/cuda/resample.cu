// Bootstrap replicates, from the draws that cpu/resample.py defines. Every rounding step is
// spelled out, so that the draws are the CPU's to the bit.
//
// A thread has one replicate, along the grid's y. For the exact form a block has a tile or a
// segment (see segments.cuh) along x, and up to COLUMNS of terms [rows, columns] along z. It
// stages rows in shared memory, and each thread sums them under its own draws, in registers.
#include "hashing.cuh"
#include "segments.cuh"

__device__ unsigned scramble(unsigned bits) {
    bits = (bits ^ (bits >> 16)) * 0x7FEB352Du;
    bits = (bits ^ (bits >> 15)) * 0x846CA68Bu;
    return bits ^ (bits >> 16);
}

// The float32 logarithm of cpu/elementary.py.
__device__ float logarithm(float x) {
    constexpr unsigned ONE = 0x3F800000u, SQRT_HALF = 0x3F3504F3u;
    const unsigned bits = __float_as_uint(x), exponent = ((bits + (ONE - SQRT_HALF)) >> 23) - 127;
    const float fraction = __fadd_rn(__uint_as_float(bits - (exponent << 23)), -1);
    const float ratio = __fdiv_rn(fraction, __fadd_rn(fraction, 2)), square = __fmul_rn(ratio, ratio);
    float series = float(2.0 / 9);
#pragma unroll
    for (int power = 3; power >= 0; --power) series = __fmaf_rn(series, square, float(2.0 / (2 * power + 1)));
    return __fmaf_rn(float(int(exponent)), float(0.6931471805599453), __fmul_rn(ratio, series));
}

__device__ float exponential(Bits state, unsigned replicate) {
    const unsigned bits = scramble(scramble(replicate * 0x9E3779B9u + unsigned(state)) ^ unsigned(state >> 32));
    const float from_one_to_two = __uint_as_float((bits >> 9) | 0x3F800000u);
    return -logarithm(__fadd_rn(from_one_to_two, -(1 - 0x1p-24f)));
}

__device__ Index own_replicate() { return Index(blockIdx.y) * THREADS + threadIdx.x; }

KERNEL draw(
    const Index* keys, Index seed, Index resamples, double* draws /* [keys, resamples] */) {
    if (own_replicate() >= resamples) return;
    const float drawn = exponential(seeded_hash(keys[blockIdx.x], seed), own_replicate());
    draws[blockIdx.x * resamples + own_replicate()] = drawn;
}

struct Replicate {
    const double* terms;
    const Index *order, *units;
    Index columns, seed, resamples;
    double sums[COLUMNS] = {};

    __device__ Index column(int own) const { return Index(blockIdx.z) * COLUMNS + own; }

    // Where this thread's sum of a column lies in an array [columns, count, resamples].
    __device__ Index place(int own, Index number, Index count) const {
        return (column(own) * count + number) * resamples + own_replicate();
    }

    __device__ bool has(int own) const { return column(own) < columns && own_replicate() < resamples; }

    // Every thread of the block must call this with the same range.
    __device__ void add_rows(Range range) {
        __shared__ Bits states[THREADS];
        __shared__ double staged[COLUMNS][THREADS];
        for (Index first = range.start; first < range.stop; first += THREADS) {
            const int size = lesser(THREADS, range.stop - first);
            if (int(threadIdx.x) < size) {
                const Index row = order ? order[first + threadIdx.x] : first + threadIdx.x;
                states[threadIdx.x] = seeded_hash(units[row], seed);
#pragma unroll
                for (int own = 0; own < COLUMNS; ++own) {
                    staged[own][threadIdx.x] = column(own) < columns ? terms[row * columns + column(own)] : 0;
                }
            }
            __syncthreads();  // the rows are staged
            for (int row = 0; row < size; ++row) {
                const double drawn = exponential(states[row], own_replicate());
#pragma unroll
                for (int own = 0; own < COLUMNS; ++own) sums[own] += drawn * staged[own][row];
            }
            __syncthreads();  // and all threads are done with them
        }
    }

    __device__ void store(double* array, Index count) const {
#pragma unroll
        for (int own = 0; own < COLUMNS; ++own) {
            if (has(own)) array[place(own, blockIdx.x, count)] = sums[own];
        }
    }
};

KERNEL resample_tiles(
    const double* terms, const Index* order, const int* keys, const Index* units,
    Index rows, Index columns, Index tile_rows, Index seed, Index resamples, double* tile_sums) {
    Replicate replicate{terms, order, units, columns, seed, resamples};
    replicate.add_rows(Segments{keys, rows, tile_rows}.whole_tile(blockIdx.x));
    replicate.store(tile_sums, rows / tile_rows);
}

KERNEL resample_segments(
    const double* terms, const Index* order, const int* keys, const Index* units,
    Index rows, Index columns, Index tile_rows, Index seed, Index resamples,
    const double* tile_sums, Index segments, double* sums) {
    Replicate replicate{terms, order, units, columns, seed, resamples};
    const auto [head, tiles, tail] = Segments{keys, rows, tile_rows}.parts(blockIdx.x);
    replicate.add_rows(head);
    for (Index tile = tiles.start; tile < tiles.stop; ++tile) {
#pragma unroll
        for (int own = 0; own < COLUMNS; ++own) {
            if (replicate.has(own)) replicate.sums[own] += tile_sums[replicate.place(own, tile, rows / tile_rows)];
        }
    }
    replicate.add_rows(tail);
    replicate.store(sums, segments);
}
