// Each row's weighted NLL and its first three derivatives in beta, as terms [rows, count, 4] for
// tally.cu to sum by group. cpu/temperature.py has the algebra, softmax.cuh the mappings.
#include "softmax.cuh"

// A label masked with the lowest finite float must not overflow when beta multiplies it.
constexpr Real LOWEST_MARGIN = -1e30;

struct alignas(16) Terms { double orders[4]; };

struct Differentiate {
    using Sums = Moments<true>;

    Index count;
    const double* weights;  // null weighs every row 1
    Terms* terms;
    Real *slopes, *curvatures;
    bool *used, *invalid;

    __device__ void operator()(const Row& row, Index which, Real beta, const Sums& rest) const {
        const bool usable = row.valid() && row.margin() > -infinity();
        const Real of_label = beta * fmax(row.margin(), LOWEST_MARGIN), share = 1 / (rest.e + 1);
        const Real mean = rest.ex * share * LN_2;
        const Real square = rest.exx * share * (LN_2 * LN_2);
        const Real cube = rest.exxx * share * (LN_2 * LN_2 * LN_2);
        const Real slope = mean - of_label, curvature = square - mean * mean;

        const Real orders[] = {
            log1p(rest.e) - of_label, slope, curvature, cube - mean * (square + 2 * curvature)};
        const double weight = weights ? weights[row.number] : 1;
        Terms weighted;
#pragma unroll
        for (int order = 0; order < 4; ++order) weighted.orders[order] = usable ? weight * orders[order] : 0;
        terms[row.number * count + which] = weighted;
        if (which == 0) {
            slopes[row.number] = usable ? slope : 0;
            curvatures[row.number] = usable ? curvature : 0;
            used[row.number] = usable;
            invalid[row.number] = !row.valid();
        }
    }
};

KERNEL temperature(
    const Stored* logits, const int* labels, const double* betas, const int* groups,
    Index rows, Index classes, Index group_count, Index count,
    Index chunks, Real* chunk_peaks, int* chunk_tops, Real* chunk_moments,
    const double* weights, double* terms, Real* slopes, Real* curvatures, bool* used, bool* invalid) {
    MAPPING(
        Input{logits, labels, betas, groups, rows, classes, group_count, count,
              chunks, chunk_peaks, chunk_tops, chunk_moments},
        Differentiate{count, weights, reinterpret_cast<Terms*>(terms), slopes, curvatures, used, invalid});
}
