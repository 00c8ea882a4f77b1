// The walk over predictions [rows, width] that score and temperature share. Each logit leaves device
// memory once, and then stays in shared memory or registers for all of a row's temperatures.
//
//   mapping                    classes                who has a row
//   binary_rows                one score for two      a thread
//   narrow_rows                to ITEMS               a thread; the block loads its rows together
//   team_rows                  to TEAM_LANES * ITEMS  TEAM_LANES threads, and then one for its ending
//   row_chunks, merged_chunks  any                    a team for each chunk, then one to merge
//
// Chunks keep the card busy on a few rows of a whole vocabulary. A mapping ends by calling
// finish(input, row, index, beta, moments) once for each chosen row and temperature. Probabilities
// are read once more, mostly from cache, to check them and to score them as they are stated.
#pragma once
#include "keys.cuh"
#include "moments.cuh"
#include "probabilities.cuh"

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
    const double* betas;  // [count]
    Real of_label = 0;    // the label's logit
    Peak peak = {};
    int stated_top = -1;  // only of probabilities, like the next
    bool is_stated_validly = false;

    __device__ bool valid() const {
        const bool has_peak = peak.value > -infinity() && peak.value < infinity();
        return label >= 0 && (stated_top < 0 ? has_peak : is_stated_validly);
    }
    __device__ int safe_label() const { return label < 0 ? 0 : label; }
    __device__ int top() const { return stated_top < 0 ? peak.top : stated_top; }
    __device__ Real margin() const { return listed(of_label, peak.value) - peak.value; }
};

struct Input {
    const Stored* values;
    Index width;  // 1 for binary scores
    Reading reading;
    const double* betas;  // [groups, count]
    Index count;
    Keys keys;
    // Only for chunks.
    Index chunks;
    Real* chunk_peaks;    // [rows, chunks]
    int* chunk_tops;      // [rows, chunks]
    Real* chunk_moments;  // [rows, count, chunks, 6]

    __device__ Span span(Index row) const { return {values + row * width, int(width)}; }

    __device__ bool has(Index row) const { return row < keys.rows && keys.is_chosen(row); }

    __device__ Heading heading(Index row) const { return {row, keys.labels[row], keys.group(row)}; }

    __device__ Row row(Heading heading) const {
        const auto [number, label, group] = heading;
        if (label < 0 || label >= (width == 1 ? 2 : width) || group < 0) return {number, -1, betas};
        return {number, label, betas + group * count};
    }

    __device__ Real logit(Real stored) const {
        return reading.are_probabilities ? as_logit(stored, reading.least_log) : stored;
    }

    __device__ Real logit_of_label(const Row& row) const { return logit(widen(span(row.number).data[row.safe_label()])); }

    // The first of the betas that needs a softmax.
    template <class Finish>
    __device__ int first_scaled() const { return Finish::TAKES_STATED && reading.are_probabilities; }

    template <class Sums>
    __device__ Sums& moments(Index row, Index index, Index chunk) const {
        return reinterpret_cast<Sums*>(chunk_moments)[(row * count + index) * chunks + chunk];
    }
};

#define INPUT_PARAMETERS                                                                                   \
    const Stored *values, Index width, Index are_probabilities, Index positive, Index has_classes,         \
    Index is_checked, Index least_log, Index sum_slack, const double *betas, Index count, KEY_PARAMETERS,  \
    Index chunks, Real *chunk_peaks, int *chunk_tops, Real *chunk_moments
#define INPUT                                                                                              \
    Input{values, width,                                                                                   \
          {bool(are_probabilities), bool(positive), bool(has_classes), bool(is_checked),                   \
           __longlong_as_double(least_log), __longlong_as_double(sum_slack)},                              \
          betas, count, KEYS, chunks, chunk_peaks, chunk_tops, chunk_moments}

// Give a row of probabilities its stated scores, which one thread must hand on.
template <class Finish>
__device__ void take_stated(const Input& input, const Finish& finish, Row& row, const Stated& stated, bool hands_on) {
    row.stated_top = stated.top, row.is_stated_validly = stated.valid;
    if constexpr (Finish::TAKES_STATED) {
        if (hands_on) finish.end(input, row, 0, stated.confidence, stated.nll, stated.brier);
    }
}

// All that is done for a row before its softmax. Every lane of its team must call this.
template <bool BINARY = false, int LANES, class Finish>
__device__ Row open_row(const Team<LANES>& team, const Input& input, const Finish& finish, Heading heading) {
    Row row = input.row(heading);
    const Span span = input.span(row.number);
    if constexpr (!BINARY) row.of_label = input.logit_of_label(row);
    if (!input.reading.are_probabilities) return row;
    const Stated stated = BINARY ? read_binary(widen(span.data[0]), row.safe_label(), input.reading)
                                 : read_vector(team, span, row.safe_label(), input.reading);
    take_stated(input, finish, row, stated, team.lane == 0);
    return row;
}

template <class Finish>
__device__ void binary_rows(const Input& input, const Finish& finish) {
    const Team<1> thread;
    if (!input.has(thread.number)) return;
    Row row = open_row<true>(thread, input, finish, input.heading(thread.number));
    Real of_zero = 0, of_one = widen(input.values[row.number]);
    if (input.reading.are_probabilities) {
        const Real chance = clamped(of_one), least = input.reading.least_log;
        of_zero = fmax(log1p(-chance), least), of_one = as_logit(chance, least);
    }
    row.peak.add(of_zero, 0), row.peak.add(of_one, 1);
    row.of_label = row.label == 1 ? of_one : of_zero;
    for (Index which = input.first_scaled<Finish>(); which < input.count; ++which) {
        const Real beta = row.betas[which];
        typename Finish::Sums sums;
        sums.add(((row.peak.top == 1 ? of_zero : of_one) - row.peak.value) * (beta * LOG2_E));
        finish(input, row, which, beta, sums);
    }
}

template <class Finish>
__device__ void narrow_rows(const Input& input, const Finish& finish) {
    constexpr int IN_FLIGHT = 4;
    __shared__ Real tile[THREADS * (ITEMS + 1)];
    const int classes = input.width;
    const Index rows = input.keys.rows;
    // Threads read `classes` apart. An even stride would crowd a few banks without these gaps.
    const auto slot = [classes](unsigned index) { return classes % 2 ? index : index + index / WARP; };

    const Index first_row = Index(blockIdx.x) * THREADS, number = first_row + threadIdx.x;
    const Heading heading = input.heading(lesser(number, rows - 1));
    const Span span{input.span(first_row).data, int(lesser(THREADS, rows - first_row)) * classes};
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
    if (!input.has(number)) return;

    Row row = open_row(Team<1>{}, input, finish, heading);
    const int start = threadIdx.x * classes, first_scaled = input.first_scaled<Finish>();
    if (first_scaled == input.count) return;
    if (input.reading.are_probabilities) {
        for (int index = start; index < start + classes; ++index) tile[slot(index)] = input.logit(tile[slot(index)]);
    }
    for (int index = 0; index < classes; ++index) row.peak.add(tile[slot(start + index)], index);
    if (row.peak.top != NO_CLASS) tile[slot(start + row.peak.top)] = -infinity();
    for (Index which = first_scaled; which < input.count; ++which) {
        const Real beta = row.betas[which];
        typename Finish::Sums sums;
        for (int index = 0; index < classes; ++index) {
            sums.add((tile[slot(start + index)] - row.peak.value) * (beta * LOG2_E));
        }
        finish(input, row, which, beta, sums);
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
    __device__ Peak largest(const Lanes& team, const Reading& reading = {}) {
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) below[item] = widen(loaded[item / WINDOW].values[item % WINDOW]);
        if (reading.are_probabilities) {
#pragma unroll
            for (int item = 0; item < ITEMS; ++item) below[item] = as_logit(below[item], reading.least_log);
        }
        Real peak = -infinity();
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) peak = higher(peak, below[item]);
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

// An ending takes longer than a walk, and needs one thread. So a team walks several rows in turn,
// until each lane holds one row at one temperature, and then all lanes end at once. With more
// temperatures than lanes it has a single row, which later rounds read from the cache.
template <class Finish>
__device__ void team_rows(const Input& input, const Finish& finish) {
    using Sums = typename Finish::Sums;
    const Lanes team;
    const int count = input.count, first_scaled = input.first_scaled<Finish>();
    const int at_once = lesser(count, TEAM_LANES), turns = TEAM_LANES / at_once;  // as in softmax.py
    const int own_turn = team.lane / at_once;
    const Index first_row = team.number * turns;
#pragma unroll 1
    for (int first = 0; first < count; first += at_once) {
        const int own = first + team.lane % at_once, stop = lesser(first + at_once, count);
        Stated own_stated = {};
        Peak own_peak;
        Sums own_sums;
#pragma unroll 1
        for (int turn = 0; turn < turns; ++turn) {
            const Index number = first_row + turn;
            if (!input.has(number)) continue;
            const Heading heading = input.heading(number);
            if (input.reading.are_probabilities) {
                const Stated stated = read_vector(team, input.span(number), input.row(heading).safe_label(), input.reading);
                if (turn == own_turn) own_stated = stated;
                if (first_scaled == count) continue;
            }
            Held held(team, input.span(number), 0);
            const Peak peak = held.largest<true>(team, input.reading);
            if (turn == own_turn) own_peak = peak;
            const double* betas = input.row(heading).betas;
#pragma unroll 1
            for (int which = first ? first : first_scaled; which < stop; ++which) {
                Sums sums = held.moments<Sums>(Real(betas[which]));
                sums.share(team);
                if (turn == own_turn && which == own) own_sums = sums;
            }
        }
        if (own_turn >= turns || own >= count || !input.has(first_row + own_turn)) continue;
        Row row = input.row(input.heading(first_row + own_turn));
        row.of_label = input.logit_of_label(row), row.peak = own_peak;
        if (input.reading.are_probabilities) take_stated(input, finish, row, own_stated, own == 0);
        if (own >= first_scaled) finish(input, row, own, Real(row.betas[own]), own_sums);
    }
}

// Add up each lane's part(which, beta) for every temperature, and hand it to use(which, beta, sums).
// Lanes keep a temperature each, so that what follows is done for all of them at once.
template <class Finish, class Part, class Use>
__device__ void each_temperature(const Lanes& team, const Input& input, const Row& row, Part part, Use use) {
    using Sums = typename Finish::Sums;
    const int count = input.count;
    for (int first = input.first_scaled<Finish>(); first < count; first += TEAM_LANES) {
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
__device__ void row_chunks(const Input& input, const Finish&) {
    using Sums = typename Finish::Sums;
    const Lanes team;
    const Index number = team.number / input.chunks, chunk = team.number % input.chunks;
    if (!input.has(number)) return;
    const Heading heading = input.heading(number);
    Held held(team, input.span(number), chunk);
    const Row row = input.row(heading);
    const Peak peak = held.largest<true>(team, input.reading);
    if (team.lane == 0) input.chunk_peaks[team.number] = peak.value, input.chunk_tops[team.number] = peak.top;
    each_temperature<Finish>(
        team, input, row, [&](int, Real beta) { return held.moments<Sums>(beta); },
        [&](int which, Real, const Sums& sums) { input.moments<Sums>(number, which, chunk) = sums; });
}

template <class Finish>
__device__ void merged_chunks(const Input& input, const Finish& finish) {
    using Sums = typename Finish::Sums;
    const Lanes team;
    if (!input.has(team.number)) return;
    Row row = open_row(team, input, finish, input.heading(team.number));
    if (input.first_scaled<Finish>() == input.count) return;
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
    each_temperature<Finish>(
        team, input, row, own_chunks,
        [&](int which, Real beta, const Sums& sums) { finish(input, row, which, beta, sums); });
}
