// Confidence, outcome, NLL and Brier score of each row, at several temperatures at once.
// Outputs are [count, rows] or [rows]. cpu/score.py has the algebra, softmax.cuh the mappings.
#include "softmax.cuh"

struct Score {
    using Sums = Moments<false>;

    Index rows;
    double* confidence;
    Real *nll, *brier;
    bool *correct, *invalid;

    __device__ void operator()(const Row& row, Index which, Real beta, const Sums& rest) const {
        const double top_share = 1 / (double(rest.e) + 1);
        const Real share = Real(top_share);
        const Real label_share = two_to_the(row.margin() * (beta * LOG2_E)) * share;
        const Real squares = ((row.correct() ? rest.e * rest.e : 1) + rest.ee) * (share * share);

        const Index at = which * rows + row.number;
        confidence[at] = top_share;
        nll[at] = log1p(rest.e) - beta * row.margin();
        brier[at] = squares + (row.correct() ? 0 : 1 - 2 * label_share);
        if (which == 0) {
            correct[row.number] = row.correct();
            invalid[row.number] = !row.valid();
        }
    }
};

KERNEL score(
    const Stored* logits, const int* labels, const double* betas, const int* groups,
    Index rows, Index classes, Index group_count, Index count,
    Index chunks, Real* chunk_peaks, int* chunk_tops, Real* chunk_moments,
    double* confidence, Real* nll, Real* brier, bool* correct, bool* invalid) {
    MAPPING(
        Input{logits, labels, betas, groups, rows, classes, group_count, count,
              chunks, chunk_peaks, chunk_tops, chunk_moments},
        Score{rows, confidence, nll, brier, correct, invalid});
}
