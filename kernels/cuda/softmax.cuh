// The walk over logits [rows, classes] that score and temperature share. Each logit leaves device
// memory once, and then stays in shared memory or registers for all of a row's temperatures.
//
//   mapping                    classes                    who has a row
//   narrow_rows                to NARROW                  a thread; the block loads its rows together
//   team_rows                  to TEAM_LANES * TEAM_ITEMS TEAM_LANES threads
//   row_chunks, merged_chunks  any                        a team for each chunk, then one to merge
//
// Chunks keep the card busy on a few rows of a whole vocabulary. A mapping ends by calling
// finish(row, index, beta, moments) once for each row and temperature.
#pragma once
#include "load.cuh"

constexpr Real LN_2 = 0.6931471805599453;
constexpr Real LOG2_E = 1.4426950408889634;
constexpr Real LEAST_EXPONENT = sizeof(Real) == 4 ? -60 : -500;  // as on the CPU
constexpr int NO_CLASS = 0x7FFFFFFF;

// The largest logit, and the first class that has it.
struct Peak {
    Real value = -infinity();
    int top = NO_CLASS;

    // Classes must come in ascending order. NaN counts as +inf, which makes the row invalid too.
    __device__ void add(Real logit, int index) {
        logit = fmin(logit, infinity());
        if (logit > value) *this = {logit, index};
    }

    template <int LANES>
    __device__ void share(const Team<LANES>& team) {
#pragma unroll
        for (int distance = LANES / 2; distance > 0; distance /= 2) {
            const Peak other{team.partner(value, distance), team.partner(top, distance)};
            if (other.value > value || (other.value == value && other.top < top)) *this = other;
        }
    }
};

// Sums over all classes but the top one, of e = 2^x with x = rate * (logit - peak).
// For derivatives, only masked classes are left out: a saturated row's slope must keep its sign.
template <bool DERIVATIVES>
struct Moments {
    Real e = 0, ee = 0, ex = 0, exx = 0, exxx = 0;

    __device__ static bool counts(Real x) { return x > (DERIVATIVES ? -infinity() : LEAST_EXPONENT); }

    __device__ void add(Real x) {
        const Real clamped = fmax(x, LEAST_EXPONENT), term = counts(x) ? exp2(clamped) : 0;
        e += term;
        if constexpr (DERIVATIVES) {
            ex += term * clamped;
            exx += term * clamped * clamped;
            exxx += term * clamped * clamped * clamped;
        } else {
            ee += term * term;
        }
    }

    // Add sums that were taken about another peak, whose own x is `shift`.
    __device__ void add_shifted(const Moments& part, Real shift) {
        if (!counts(shift)) return;
        shift = fmax(shift, LEAST_EXPONENT);
        const Real scale = exp2(shift);
        e += scale * part.e;
        ee += scale * scale * part.ee;
        ex += scale * (part.ex + shift * part.e);
        exx += scale * (part.exx + shift * (2 * part.ex + shift * part.e));
        exxx += scale * (part.exxx + shift * (3 * part.exx + shift * (3 * part.ex + shift * part.e)));
    }

    template <int LANES>
    __device__ void share(const Team<LANES>& team) {
        e = team.sum(e);
        if constexpr (DERIVATIVES) {
            ex = team.sum(ex), exx = team.sum(exx), exxx = team.sum(exxx);
        } else {
            ee = team.sum(ee);
        }
    }
};

struct Row {
    Index number;
    bool valid, correct;
    Real margin;  // the label's logit less the peak
};

struct Input {
    const Stored* logits;
    const int* labels;
    const double* betas;  // [groups, count]
    const int* groups;
    Index rows, classes, count;
    // Only for chunks.
    Index chunks;
    Real* chunk_peaks;    // [rows, chunks]
    int* chunk_tops;      // [rows, chunks]
    Real* chunk_moments;  // [rows, count, chunks, 5]

    __device__ Span span(Index row) const { return {logits + row * classes, int(classes)}; }

    __device__ Real beta(Index row, Index index) const { return Real(betas[groups[row] * count + index]); }

    __device__ Row describe(Index row, Peak peak) const {
        const int label = labels[row];
        const Real margin = widen(logits[row * classes + label]) - peak.value;
        return {row, peak.value > -infinity() && peak.value < infinity(), peak.top == label, margin};
    }

    template <class Sums>
    __device__ Sums& moments(Index row, Index index, Index chunk) const {
        return reinterpret_cast<Sums*>(chunk_moments)[(row * count + index) * chunks + chunk];
    }
};

template <class Finish>
__device__ void narrow_rows(const Input& input, const Finish& finish) {
    __shared__ Real tile[THREADS * (NARROW + 1)];
    const int classes = input.classes;
    // Threads read `classes` apart. An even stride would crowd a few banks without these gaps.
    const auto slot = [classes](int index) { return classes % 2 ? index : index + index / WARP; };

    const Index first_row = Index(blockIdx.x) * THREADS, row = first_row + threadIdx.x;
    const Span span{input.span(first_row).data, int(lesser(THREADS, input.rows - first_row)) * classes};
    for (int window = threadIdx.x; span.first_of(window) < span.size; window += THREADS) {
        const Window loaded = span.load(window);
#pragma unroll
        for (int place = 0; place < WINDOW; ++place) {
            const int index = span.first_of(window) + place;
            if (index >= 0 && index < span.size) tile[slot(index)] = widen(loaded.values[place]);
        }
    }
    __syncthreads();
    if (row >= input.rows) return;

    const int start = threadIdx.x * classes;
    Peak peak;
    for (int index = 0; index < classes; ++index) peak.add(tile[slot(start + index)], index);
    const Row described = input.describe(row, peak);
    for (Index which = 0; which < input.count; ++which) {
        const Real beta = input.beta(row, which);
        typename Finish::Sums sums;
        for (int index = 0; index < classes; ++index) {
            if (index != peak.top) sums.add((tile[slot(start + index)] - peak.value) * (beta * LOG2_E));
        }
        finish(described, which, beta, sums);
    }
}

// LANES * ITEMS logits of one row, in a team's registers, as their distances below their peak.
template <int LANES, int ITEMS>
struct Held {
    static constexpr int WINDOWS = ITEMS / WINDOW;

    Real below[ITEMS];
    Peak peak;

    __device__ Held(const Team<LANES>& team, Span span, int chunk) {
        const int own_window = chunk * LANES * WINDOWS + team.lane;
        // All loads are issued before any is used, so that their latencies overlap.
        Window loaded[WINDOWS];
#pragma unroll
        for (int turn = 0; turn < WINDOWS; ++turn) loaded[turn] = span.load(own_window + turn * LANES);

        const int first = span.first_of(own_window);
        const auto class_of = [first](int item) { return first + item / WINDOW * LANES * WINDOW + item % WINDOW; };
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            below[item] = widen(loaded[item / WINDOW].values[item % WINDOW]);
            peak.add(below[item], class_of(item));
        }
        peak.share(team);
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            below[item] = class_of(item) == peak.top ? -infinity() : below[item] - peak.value;
        }
    }

    template <class Sums>
    __device__ Sums moments(const Team<LANES>& team, Real beta) const {
        Sums sums;
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) sums.add(below[item] * (beta * LOG2_E));
        sums.share(team);
        return sums;
    }
};

template <class Finish>
__device__ void team_rows(const Input& input, const Finish& finish) {
    const Team<TEAM_LANES> team;
    const Index row = team.number;
    if (row >= input.rows) return;
    const Held<TEAM_LANES, TEAM_ITEMS> held(team, input.span(row), 0);
    const Row described = input.describe(row, held.peak);
    for (Index which = 0; which < input.count; ++which) {
        const Real beta = input.beta(row, which);
        const auto sums = held.template moments<typename Finish::Sums>(team, beta);
        if (team.lane == 0) finish(described, which, beta, sums);
    }
}

template <class Finish>
__device__ void row_chunks(const Input& input, const Finish&) {
    using Sums = typename Finish::Sums;
    const Team<TEAM_LANES> team;
    const Index row = team.number / input.chunks, chunk = team.number % input.chunks;
    if (row >= input.rows) return;
    const Held<TEAM_LANES, TEAM_ITEMS> held(team, input.span(row), chunk);
    if (team.lane == 0) {
        input.chunk_peaks[team.number] = held.peak.value;
        input.chunk_tops[team.number] = held.peak.top;
    }
    for (Index which = 0; which < input.count; ++which) {
        const Sums sums = held.template moments<Sums>(team, input.beta(row, which));
        if (team.lane == 0) input.moments<Sums>(row, which, chunk) = sums;
    }
}

template <class Finish>
__device__ void merged_chunks(const Input& input, const Finish& finish) {
    using Sums = typename Finish::Sums;
    const Team<TEAM_LANES> team;
    const Index row = team.number;
    if (row >= input.rows) return;
    const Real* peaks = input.chunk_peaks + row * input.chunks;
    const int* tops = input.chunk_tops + row * input.chunks;

    Peak peak;
    for (Index chunk = team.lane; chunk < input.chunks; chunk += TEAM_LANES) peak.add(peaks[chunk], tops[chunk]);
    peak.share(team);
    const Row described = input.describe(row, peak);
    for (Index which = 0; which < input.count; ++which) {
        const Real beta = input.beta(row, which);
        Sums sums;
        for (Index chunk = team.lane; chunk < input.chunks; chunk += TEAM_LANES) {
            Sums part = input.moments<Sums>(row, which, chunk);
            if (tops[chunk] != peak.top) part.add(0);  // a chunk left its own top class out
            sums.add_shifted(part, (peaks[chunk] - peak.value) * (beta * LOG2_E));
        }
        sums.share(team);
        if (team.lane == 0) finish(described, which, beta, sums);
    }
}
