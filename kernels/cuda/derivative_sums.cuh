// Adding one row's derivatives at one beta to DerivativeTables. cpu/derivative_sums.py is its twin.
#pragma once
#include "tables.cuh"

constexpr int ORDERS = 5;

struct RowDerivatives {
    double orders[ORDERS];
    bool valid, used;
};

struct DerivativeTables {
    Tables groups, slopes;
    double* steepest;  // [2, models]
    Index *impossible, *faults;

    __device__ void add(const Keys& keys, Index row, Index which, double beta, const RowDerivatives& of_row) const {
        const int group = keys.group(row);
        if (!of_row.used || group < 0) {
            if (which) return;
            if (of_row.valid && group >= 0) add_to(impossible + group, 1);
            else note_fault(faults, INVALID, keys.number(row));
            return;
        }
        const double w = keys.weight(row), slope = of_row.orders[1];
        const Slot sums = groups.slot(which, group, row);
        sums.add(0, w), sums.add(ORDERS + 1, w * w), sums.add(ORDERS + 2, 1);
#pragma unroll
        for (int order = 0; order < ORDERS; ++order) sums.add(1 + order, w * of_row.orders[order]);
        if (which) return;

        const Index model = keys.slice(0, row);
        const Slot bucket = slopes.slot(0, model * keys.buckets + keys.bucket(row), row);
        bucket.add(0, w), bucket.add(1, w * slope), bucket.add(2, w * of_row.orders[2]);
        if (slopes.width > 3) bucket.add(3, 1);
        raise_to(steepest + model, -slope), raise_to(steepest + keys.model_count + model, slope);
        if (slope > FAR * beta) note_fault(faults, FAR_LABEL, keys.number(row));
    }
};

#define DERIVATIVE_TABLE_PARAMETERS \
    TABLE_PARAMETERS(groups), TABLE_PARAMETERS(slopes), double *steepest, Index *impossible, Index *faults
#define DERIVATIVE_TABLES DerivativeTables{TABLES(groups), TABLES(slopes), steepest, impossible, faults}
