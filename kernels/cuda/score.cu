// From predictions and keys to sums of confidence, outcome, NLL and Brier score, at every beta at
// once. cpu/score.py has the algebra, softmax.cuh the mappings, and tables.cuh the sums.
//
// One ending adds each row to the tables. The other, if outputs are given, stores its scores there.
#include "score_sums.cuh"
#include "softmax.cuh"

// Scores of rows.py: [count, rows] or [rows].
struct Outputs {
    double* confidence;
    bool *outcome, *correct;
    Real *nll, *brier;
    bool* invalid;
};

struct Score {
    using Sums = Moments<false>;
    static constexpr bool TAKES_STATED = true;

    Outputs outputs;
    ScoreTables tables;

    __device__ void operator()(const Input& input, const Row& row, Index which, Real beta, const Sums& rest) const {
        const bool is_top = row.peak.top == row.label;
        const double top_share = 1 / (double(rest.e) + 1);
        const Real share = Real(top_share);
        const Real label_share = two_to_the(row.margin() * (beta * LOG2_E)) * share;
        const Real squares = ((is_top ? rest.e * rest.e : 1) + rest.ee) * (share * share);
        const Real brier = squares + (is_top ? 0 : 1 - 2 * label_share);
        const double confidence = input.reading.positive && row.peak.top != 1 ? 1 - top_share : top_share;
        end(input, row, which, confidence, log1p(rest.e) - beta * row.margin(), input.width == 1 ? brier / 2 : brier);
    }

    __device__ void end(const Input& input, const Row& row, Index which, double confidence, Real nll, Real brier) const {
        const bool right = row.top() == row.label, outcome = input.reading.positive ? row.label == 1 : right;
        const bool correct = input.reading.has_classes ? right : outcome;
        if (!outputs.invalid) {
            tables.add(input.keys, row.number, which, row.valid(), {confidence, double(outcome), double(correct), nll, brier});
            return;
        }
        const Index at = which * input.keys.rows + row.number;
        outputs.confidence[at] = confidence, outputs.nll[at] = nll, outputs.brier[at] = brier;
        if (which) return;
        outputs.outcome[at] = outcome, outputs.correct[at] = correct, outputs.invalid[at] = !row.valid();
    }
};

KERNEL score(
    INPUT_PARAMETERS,
    double* confidence, bool* outcome, bool* correct, Real* nll, Real* brier, bool* invalid,
    SCORE_TABLE_PARAMETERS) {
    MAPPING(INPUT, Score{{confidence, outcome, correct, nll, brier, invalid}, SCORE_TABLES});
}
