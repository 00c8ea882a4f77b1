// From predictions and keys to sums of the NLL and its first four derivatives in beta.
// cpu/temperature.py has the algebra, softmax.cuh the mappings, and tables.cuh the sums.
//
// One ending adds each row to the tables. The other, if outputs are given, stores its terms there.
#include "derivative_sums.cuh"
#include "softmax.cuh"

// A label masked with the lowest finite float must not overflow when beta multiplies it.
constexpr Real LOWEST_MARGIN = -1e30;

struct Differentiate {
    using Sums = Moments<true>;
    static constexpr bool TAKES_STATED = false;

    double* terms;  // [count, ORDERS, rows]
    bool *used, *invalid;
    DerivativeTables tables;

    __device__ void operator()(const Input& input, const Row& row, Index which, Real beta, const Sums& rest) const {
        const Real of_label = beta * fmax(row.margin(), LOWEST_MARGIN), share = 1 / (rest.e + 1);
        const Real mean = rest.ex * share * LN_2;
        const Real square = rest.exx * share * (LN_2 * LN_2);
        const Real cube = rest.exxx * share * (LN_2 * LN_2 * LN_2);
        const Real quartic = rest.exxxx * share * (LN_2 * LN_2 * LN_2 * LN_2);
        const Real second = square - mean * mean, third = cube - mean * (square + 2 * second);
        const Real fourth = quartic - mean * (cube + 3 * third) - 3 * square * second;
        const RowDerivatives of_row{
            {log1p(rest.e) - of_label, mean - of_label, second, third, fourth},
            row.valid(), row.valid() && row.margin() > -infinity()};
        if (!terms) return tables.add(input.keys, row.number, which, row.betas[which], of_row);
#pragma unroll
        for (int order = 0; order < ORDERS; ++order) {
            terms[(which * ORDERS + order) * input.keys.rows + row.number] = of_row.used ? of_row.orders[order] : 0;
        }
        if (which == 0) used[row.number] = of_row.used, invalid[row.number] = !of_row.valid;
    }
};

KERNEL temperature(INPUT_PARAMETERS, double* terms, bool* used, bool* invalid, DERIVATIVE_TABLE_PARAMETERS) {
    MAPPING(INPUT, Differentiate{terms, used, invalid, DERIVATIVE_TABLES});
}
