// RowKeys and Layout, as rows.py and tables.py define them. A key that is None there is null here.
#pragma once
#include "hashing.cuh"

struct Keys {
    const int* labels;
    Index first;
    const Index* numbers;
    const bool* chosen;
    const double* weights;
    const Index* units;
    const int* models;
    const signed char* folds;
    const int* slices;  // [slicings - 1, rows]
    Index fold_count, fold_seed, rows, model_count, slicings;
    const Index* slice_counts;  // [slicings - 1]
    Index buckets, bucket_seed;

    __device__ Index number(Index row) const { return numbers ? numbers[row] : first + row; }
    __device__ bool is_chosen(Index row) const { return !chosen || chosen[row]; }
    __device__ double weight(Index row) const { return weights ? weights[row] : 1; }
    __device__ Index unit(Index row) const { return units ? units[row] : number(row); }
    __device__ Index bucket(Index row) const { return part_of(unit(row), bucket_seed, buckets); }
    __device__ Index size(Index slicing) const { return slicing ? slice_counts[slicing - 1] : model_count; }

    // Like the group, it is -1 if it is out of range.
    __device__ int slice(Index slicing, Index row) const {
        const int code = slicing ? slices[(slicing - 1) * rows + row] : models ? models[row] : 0;
        return code >= 0 && code < size(slicing) ? code : -1;
    }

    __device__ int group(Index row) const {
        const int model = slice(0, row);
        const int fold = folds ? folds[row] : fold_count > 1 ? int(part_of(unit(row), fold_seed, fold_count)) : 0;
        return model >= 0 && fold >= 0 && fold < fold_count ? model * int(fold_count) + fold : -1;
    }
};

// A kernel takes plain parameters, which the emulator can check. tables.py gives them in this order.
#define KEY_PARAMETERS                                                                                  \
    const int *labels, Index first, const Index *numbers, const bool *chosen, const double *weights,    \
    const Index *units, const int *models, const signed char *folds, const int *slices,                 \
    Index fold_count, Index fold_seed, Index rows, Index model_count, Index slicings,                   \
    const Index *slice_counts, Index buckets, Index bucket_seed
#define KEYS                                                                                            \
    Keys{labels, first, numbers, chosen, weights, units, models, folds, slices, fold_count, fold_seed,  \
         rows, model_count, slicings, slice_counts, buckets, bucket_seed}
