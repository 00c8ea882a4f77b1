// The walk over logits [rows, classes] that score and temperature share. Each logit leaves device
// memory once, and then stays in shared memory or registers for all of a row's temperatures.
//
//   mapping                    classes                who has a row
//   narrow_rows                to ITEMS               a thread; the block loads its rows together
//   team_rows                  to TEAM_LANES * ITEMS  TEAM_LANES threads
//   row_chunks, merged_chunks  any                    a team for each chunk, then one to merge
//
// Chunks keep the card busy on a few rows of a whole vocabulary. A mapping ends by calling
// finish(row, index, beta, moments) once for each row and temperature.
#pragma once
#include "moments.cuh"

constexpr int NO_CLASS = 0x7FFFFFFF;

// NaN or +inf if either is NaN, so that a bad row has no finite peak.
__device__ inline Real higher(Real a, Real b) {
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
    if constexpr (sizeof(Real) == 4) {
        float highest;
        asm("max.NaN.f32 %0, %1, %2;" : "=f"(highest) : "f"(float(a)), "f"(float(b)));
        return highest;
    }
#endif
    return fmax(a, fmin(b, infinity()));
}

// The largest logit, and the first class that has it.
struct Peak {
    Real value = -infinity();
    int top = NO_CLASS;

    // Classes must come in ascending order. NaN counts as +inf.
    __device__ void add(Real logit, int index) {
        logit = fmin(logit, infinity());
        if (logit > value) *this = {logit, index};
    }
};

// What a row has beside its logits. It is asked for before them, so that the waits overlap.
struct Heading {
    Index number;
    int label, group;
};

struct Row {
    Index number;
    int label;            // -1 if it or the group is out of range
    Real of_label;        // the label's logit
    const double* betas;  // [count]
    Peak peak;

    __device__ bool valid() const { return label >= 0 && peak.value > -infinity() && peak.value < infinity(); }
    __device__ bool correct() const { return peak.top == label; }
    __device__ Real margin() const { return of_label - peak.value; }
};

struct Input {
    const Stored* logits;
    const int* labels;
    const double* betas;  // [group_count, count]
    const int* groups;
    Index rows, classes, group_count, count;
    // Only for chunks.
    Index chunks;
    Real* chunk_peaks;    // [rows, chunks]
    int* chunk_tops;      // [rows, chunks]
    Real* chunk_moments;  // [rows, count, chunks, 5]

    __device__ Span span(Index row) const { return {logits + row * classes, int(classes)}; }

    __device__ Heading heading(Index row) const { return {row, labels[row], groups[row]}; }

    __device__ Row row(Heading heading) const {
        const auto [number, label, group] = heading;
        if (label < 0 || label >= classes || group < 0 || group >= group_count) return {number, -1, 0, betas, {}};
        return {number, label, widen(span(number).data[label]), betas + group * count, {}};
    }

    template <class Sums>
    __device__ Sums& moments(Index row, Index index, Index chunk) const {
        return reinterpret_cast<Sums*>(chunk_moments)[(row * count + index) * chunks + chunk];
    }
};

template <class Finish>
__device__ void narrow_rows(const Input& input, const Finish& finish) {
    constexpr int IN_FLIGHT = 4;
    __shared__ Real tile[THREADS * (ITEMS + 1)];
    const int classes = input.classes;
    // Threads read `classes` apart. An even stride would crowd a few banks without these gaps.
    const auto slot = [classes](unsigned index) { return classes % 2 ? index : index + index / WARP; };

    const Index first_row = Index(blockIdx.x) * THREADS, number = first_row + threadIdx.x;
    const Heading heading = input.heading(lesser(number, input.rows - 1));
    const Span span{input.span(first_row).data, int(lesser(THREADS, input.rows - first_row)) * classes};
    for (int window = threadIdx.x; span.first_of(window) < span.size; window += IN_FLIGHT * THREADS) {
        Window loaded[IN_FLIGHT];
        span.load(loaded, window, THREADS);
#pragma unroll
        for (int turn = 0; turn < IN_FLIGHT; ++turn) {
            const int first = span.first_of(window + turn * THREADS);
            if (first >= span.size) break;
#pragma unroll
            for (int place = 0; place < WINDOW; ++place) {
                const unsigned index = first + place;
                if (index < unsigned(span.size)) tile[slot(index)] = widen(loaded[turn].values[place]);
            }
        }
    }
    __syncthreads();
    if (number >= input.rows) return;

    Row row = input.row(heading);
    const int start = threadIdx.x * classes;
    for (int index = 0; index < classes; ++index) row.peak.add(tile[slot(start + index)], index);
    if (row.valid()) tile[slot(start + row.peak.top)] = -infinity();
    for (Index which = 0; which < input.count; ++which) {
        const Real beta = row.betas[which];
        typename Finish::Sums sums;
        for (int index = 0; index < classes; ++index) {
            sums.add((tile[slot(start + index)] - row.peak.value) * (beta * LOG2_E));
        }
        finish(row, which, beta, sums);
    }
}

using Lanes = Team<TEAM_LANES>;

// TEAM_LANES * ITEMS logits of one row, in a team's registers.
struct Held {
    static constexpr int WINDOWS = ITEMS / WINDOW;

    Window loaded[WINDOWS];
    int first_class;
    Real below[ITEMS];  // each logit, or -inf if it equals the peak; once centred, less the peak
    int ties;           // this lane's classes that equal the peak, the top one aside

    __device__ Held(const Lanes& team, Span span, int chunk) {
        const int window = chunk * TEAM_LANES * WINDOWS + team.lane;
        span.load(loaded, window, TEAM_LANES);
        first_class = span.first_of(window);
    }

    template <bool CENTRED = false>
    __device__ Peak largest(const Lanes& team) {
        Real peak = -infinity();
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            below[item] = widen(loaded[item / WINDOW].values[item % WINDOW]);
            peak = higher(peak, below[item]);
        }
        peak = fmin(team.reduce(peak, higher), infinity());

        unsigned at_peak = 0;
        static_assert(ITEMS <= 32, "each item needs a bit");
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            if (below[item] == peak) at_peak |= 1u << item;
            below[item] = below[item] == peak ? -infinity() : CENTRED ? below[item] - peak : below[item];
        }
        const unsigned item = __ffs(at_peak) - 1;
        const int own = at_peak ? first_class + int(item / WINDOW * TEAM_LANES * WINDOW + item % WINDOW) : NO_CLASS;
        const int top = team.least(own);
        ties = __popc(at_peak) - (own == top);
        return {peak, top};
    }

    template <class Sums>
    __device__ Sums moments(Real beta) const {
        Sums sums;
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) sums.add(below[item] * (beta * LOG2_E));
        sums.add_ties(ties);
        return sums;
    }
};

// Add up each lane's part(which, beta) for every temperature, and hand it to use(which, beta, sums).
// Lanes keep a temperature each, so that what follows is done for all of them at once.
template <class Sums, class Part, class Use>
__device__ void each_temperature(const Lanes& team, const Row& row, int count, Part part, Use use) {
    for (int first = 0; first < count; first += TEAM_LANES) {
        Sums kept;
#pragma unroll 1
        for (int which = first; which < count && which < first + TEAM_LANES; ++which) {
            Sums sums = part(which, Real(row.betas[which]));
            sums.share(team);
            if (which == first + team.lane) kept = sums;
        }
        if (first + team.lane < count) use(first + team.lane, Real(row.betas[first + team.lane]), kept);
    }
}

template <class Finish>
__device__ void team_rows(const Input& input, const Finish& finish) {
    using Sums = typename Finish::Sums;
    const Lanes team;
    if (team.number >= input.rows) return;
    const Heading heading = input.heading(team.number);
    Held held(team, input.span(team.number), 0);
    Row row = input.row(heading);
    row.peak = held.largest<true>(team);
    each_temperature<Sums>(
        team, row, input.count, [&](int, Real beta) { return held.moments<Sums>(beta); },
        [&](int which, Real beta, const Sums& sums) { finish(row, which, beta, sums); });
}

template <class Finish>
__device__ void row_chunks(const Input& input, const Finish&) {
    using Sums = typename Finish::Sums;
    const Lanes team;
    const Index number = team.number / input.chunks, chunk = team.number % input.chunks;
    if (number >= input.rows) return;
    const Heading heading = input.heading(number);
    Held held(team, input.span(number), chunk);
    const Row row = input.row(heading);
    const Peak peak = held.largest<true>(team);
    if (team.lane == 0) input.chunk_peaks[team.number] = peak.value, input.chunk_tops[team.number] = peak.top;
    each_temperature<Sums>(
        team, row, input.count, [&](int, Real beta) { return held.moments<Sums>(beta); },
        [&](int which, Real, const Sums& sums) { input.moments<Sums>(number, which, chunk) = sums; });
}

template <class Finish>
__device__ void merged_chunks(const Input& input, const Finish& finish) {
    using Sums = typename Finish::Sums;
    const Lanes team;
    if (team.number >= input.rows) return;
    Row row = input.row(input.heading(team.number));
    const Real* peaks = input.chunk_peaks + row.number * input.chunks;
    const int* tops = input.chunk_tops + row.number * input.chunks;

    Peak own;
    for (Index chunk = team.lane; chunk < input.chunks; chunk += TEAM_LANES) own.add(peaks[chunk], tops[chunk]);
    row.peak.value = team.reduce(own.value, higher);
    row.peak.top = team.least(own.value == row.peak.value ? own.top : NO_CLASS);

    const auto own_chunks = [&](int which, Real beta) {
        Sums sums;
        for (Index chunk = team.lane; chunk < input.chunks; chunk += TEAM_LANES) {
            Sums part = input.moments<Sums>(row.number, which, chunk);
            part.add_ties(tops[chunk] != row.peak.top);  // a chunk left its own top class out
            sums.add_shifted(part, (peaks[chunk] - row.peak.value) * (beta * LOG2_E));
        }
        return sums;
    };
    each_temperature<Sums>(
        team, row, input.count, own_chunks,
        [&](int which, Real beta, const Sums& sums) { finish(row, which, beta, sums); });
}
