// Adding one row's scores at one beta to ScoreTables. cpu/score_sums.py is its twin.
#pragma once
#include "errors.cuh"
#include "tables.cuh"

struct RowScores { double confidence, outcome, correct, nll, brier; };

struct ScoreTables {
    const double* cuts;  // [count, cells]
    Index cells;
    double most_nll;
    Tables means, bins;
    double* worst_nll;  // [count, slice_total]
    Index slice_total;
    Index *infinite_nll, *faults;
    Errors errors;

    __device__ void add(const Keys& keys, Index row, Index which, bool valid, RowScores scores) const {
        if (!valid) {
            if (which == 0) note_fault(faults, INVALID, keys.number(row));
            return;
        }
        const double nll = scores.nll > most_nll ? most_nll : scores.nll;
        if (nll == __uint_as_float(0x7F800000u)) add_to(infinite_nll + which, 1);
        else if (nll > FAR && which == 0) note_fault(faults, FAR_LABEL, keys.number(row));

        const double w = keys.weight(row), c = scores.confidence, y = scores.outcome;
        if (which == 0) errors.add(keys, row, c, y != 0);
        const Index cell = count_below(cuts + which * cells, cells - 1, c), bucket = keys.bucket(row);
        double* worst = worst_nll + which * slice_total;
        for (Index slicing = 0; slicing < keys.slicings; worst += keys.size(slicing++)) {
            const Index slice = keys.slice(slicing, row), table = which * keys.slicings + slicing;
            if (slice < 0) continue;
            const Slot mean = means.slot(table, slice * keys.buckets + bucket, row);
            mean.add(0, w), mean.add(1, w * c), mean.add(2, w * y), mean.add(3, w * scores.correct);
            mean.add(4, w * nll), mean.add(5, w * scores.brier), mean.add(6, w * (c * y)), mean.add(7, 1);
            const Slot bin = bins.slot(table, (cell * keys.size(slicing) + slice) * keys.buckets + bucket, row);
            bin.add(0, w), bin.add(1, w * c), bin.add(2, w * y);
            if (bins.width > 3) bin.add(3, w * w), bin.add(4, 1);
            raise_to(worst + slice, nll);
        }
    }
};

#define SCORE_TABLE_PARAMETERS                                                                             \
    const double *cuts, Index cells, Index most_nll, TABLE_PARAMETERS(means), TABLE_PARAMETERS(bins),      \
    double *worst_nll, Index slice_total, Index *infinite_nll, Index *faults,                              \
    Index *errors, Index error_count, Index is_of_class_1
#define SCORE_TABLES                                                                                       \
    ScoreTables{cuts, cells, __longlong_as_double(most_nll), TABLES(means), TABLES(bins), worst_nll,       \
                slice_total, infinite_nll, faults, {errors, error_count, bool(is_of_class_1)}}
