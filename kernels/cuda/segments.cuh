// Sums over the segments of a sorted list of rows, in an order that the data alone fixes.
//
// Float atomics would not repeat from run to run, and the exact ones of tables.cuh take too many
// words for wide rows. So a first launch sums each tile that lies within one segment, and a second sums
// each segment from its whole tiles and the rows on either side of them. No thread then has more
// than two tiles of rows to itself, however uneven the segments are.
#pragma once
#include "common.cuh"

struct Range { Index start, stop; };

struct Segments {
    const int* keys;  // [rows] ascending; a row's key is the number of its segment
    Index rows, tile_rows;

    // A tile's rows, or none if it is cut short or spans segments.
    __device__ Range whole_tile(Index tile) const {
        const Index start = tile * tile_rows, stop = start + tile_rows;
        return stop <= rows && keys[start] == keys[stop - 1] ? Range{start, stop} : Range{0, 0};
    }

    struct Parts { Range head, tiles, tail; };

    __device__ Parts parts(Index segment) const {
        const Index start = first_with(segment), stop = first_with(segment + 1);
        const Index first = (start + tile_rows - 1) / tile_rows, last = stop / tile_rows;
        if (first >= last) return {{start, stop}, {0, 0}, {0, 0}};
        return {{start, first * tile_rows}, {first, last}, {last * tile_rows, stop}};
    }

    __device__ Index first_with(Index key) const {
        Index low = 0, high = rows;
        while (low < high) {
            const Index middle = (low + high) / 2;
            if (keys[middle] < key) low = middle + 1; else high = middle;
        }
        return low;
    }
};
