// Adding to tables what has been worked out for each row beforehand. A thread has a row.
#include "derivative_sums.cuh"
#include "score_sums.cuh"

// The long integers of tables.cuh [slots, limbs + 2, width], as float64 [slots, width].
KERNEL round_sums(const Index* words, Index slots, Index limbs, Index width, Index finest, double* sums) {
    const Index at = Index(blockIdx.x) * THREADS + threadIdx.x;
    if (at >= slots * width) return;
    words += at / width * (limbs + 2) * width + at % width;
    double sum = 0;
    for (int limb = 0; limb < limbs; ++limb) sum += ldexp(double(words[limb * width]), int(finest) + limb * LIMB_BITS);
    const double infinite = __uint_as_float(0x7F800000u);
    sums[at] = sum + ((words[limbs * width] ? infinite : 0) - (words[(limbs + 1) * width] ? infinite : 0));
}

// The thread's row, or -1 if it has none that is chosen.
__device__ Index own_row(const Keys& keys) {
    const Index row = Index(blockIdx.x) * THREADS + threadIdx.x;
    return row < keys.rows && keys.is_chosen(row) ? row : -1;
}

KERNEL add_scores(
    const double* scores /* [count, 5, rows] */, const bool* invalid, Index count,
    KEY_PARAMETERS, SCORE_TABLE_PARAMETERS) {
    const Index row = own_row(KEYS);
    for (Index which = 0; which < count && row >= 0; ++which) {
        const double* at = scores + which * 5 * rows + row;
        SCORE_TABLES.add(KEYS, row, which, !invalid[row], {at[0], at[rows], at[2 * rows], at[3 * rows], at[4 * rows]});
    }
}

KERNEL add_derivatives(
    const double* terms /* [count, ORDERS, rows] */, const bool* used, const bool* invalid,
    const double* betas, Index count, KEY_PARAMETERS, DERIVATIVE_TABLE_PARAMETERS) {
    const Index row = own_row(KEYS);
    for (Index which = 0; which < count && row >= 0; ++which) {
        RowDerivatives of_row{{}, !invalid[row], used[row]};
#pragma unroll
        for (int order = 0; order < ORDERS; ++order) of_row.orders[order] = terms[(which * ORDERS + order) * rows + row];
        const int group = KEYS.group(row);
        DERIVATIVE_TABLES.add(KEYS, row, which, group < 0 ? 1 : betas[group * count + which], of_row);
    }
}

KERNEL add_columns(
    const double* columns /* [count, rows] */, const int* cells, const bool* invalid, Index count, Index cell_count,
    KEY_PARAMETERS, TABLE_PARAMETERS(sums)) {
    const Keys keys = KEYS;
    const Index row = own_row(keys);
    if (row < 0 || (invalid && invalid[row])) return;
    const Index cell = cells ? cells[row] : 0, bucket = keys.bucket(row);
    if (cell < 0 || cell >= cell_count) return;
    for (Index slicing = 0; slicing < slicings; ++slicing) {
        const Index slice = keys.slice(slicing, row);
        if (slice < 0) continue;
        const Slot slot = TABLES(sums).slot(slicing, (cell * keys.size(slicing) + slice) * buckets + bucket, row);
        slot.add(0, keys.weight(row));
        for (Index column = 0; column < count; ++column) slot.add(1 + column, keys.weight(row) * columns[column * rows + row]);
        if (sums_width > 1 + count) slot.add(1 + count, 1);
    }
}
