// Logits [rows, classes] as float32 sketches [rows, 3 + NODES]. interface.py defines them, and
// cpu/sketch.py has the algebra. Each logit leaves device memory once.
//
//   sketch_chunks   a warp holds a chunk of a row in registers, and sums it about its own runner-up
//   merge_sketches  a warp has a row, and each lane moves one node's sums to the row's runner-up
#include "softmax.cuh"

static_assert(TEAM_LANES == WARP && NODES <= WARP, "each node needs a lane");

constexpr int NODES_AN_OCTAVE = 4;

struct Chunk {
    Real peak, second;  // the second is -inf if no other class is possible
    Real sums[NODES];
};

// Node 0 is at beta = 1/8, and each is 2^(1/4) times the one before.
__device__ inline Real rate_of(int node) {
    const int step = node % NODES_AN_OCTAVE;
    const Real within = step == 0 ? 1 : step == 1 ? 1.189207115002721 : step == 2 ? 1.4142135623730951 : 1.681792830507429;
    return within * (LOG2_E / 8) * Real(1 << node / NODES_AN_OCTAVE);
}

KERNEL sketch_chunks(
    const Stored* logits, const int* labels, Index rows, Index classes, Index chunks, Real* scratch, int* tops) {
    const Lanes team;
    const Index row = team.number / chunks;
    if (row >= rows || labels[row] < 0 || labels[row] >= classes) return;
    Held held(team, Span{logits + row * classes, int(classes)}, team.number % chunks);
    const Peak peak = held.largest(team);

    Real second = held.ties ? peak.value : -infinity();
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) second = fmax(second, held.below[item]);
    second = team.reduce(second, higher);

    Chunk& chunk = reinterpret_cast<Chunk*>(scratch)[team.number];
    if (team.lane == 0) chunk.peak = peak.value, chunk.second = second, tops[team.number] = peak.top;
    if (!(second > -infinity())) return;
#pragma unroll 1
    for (int first = 0; first < NODES_AN_OCTAVE; ++first) {
        constexpr int OCTAVES = (NODES + NODES_AN_OCTAVE - 1) / NODES_AN_OCTAVE;
        const Real rate = rate_of(first);
        Real sums[OCTAVES] = {};
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            Real term = two_to_the((held.below[item] - second) * rate);
#pragma unroll
            for (int octave = 0; octave < OCTAVES; ++octave, term *= term) sums[octave] += term;
        }
#pragma unroll
        for (int octave = 0; octave < OCTAVES; ++octave) {
            const Real sum = team.sum(sums[octave] + held.ties);
            const int node = first + octave * NODES_AN_OCTAVE;
            if (team.lane == node && node < NODES) chunk.sums[node] = sum;
        }
    }
}

KERNEL merge_sketches(
    const Stored* logits, const int* labels, Index rows, Index classes, Index chunks,
    const Real* scratch, const int* tops, float* sketches) {
    const Lanes team;
    const Index row = team.number;
    if (row >= rows) return;
    const int label = labels[row];
    const Index count = label >= 0 && label < classes ? chunks : 0;
    const Chunk* parts = reinterpret_cast<const Chunk*>(scratch) + row * chunks;
    tops += row * chunks;

    Peak own;
    for (Index at = team.lane; at < count; at += WARP) own.add(parts[at].peak, tops[at]);
    const Real peak = team.reduce(own.value, higher);
    const int top = team.least(own.value == peak ? own.top : NO_CLASS);
    Real second = -infinity();
    for (Index at = team.lane; at < count; at += WARP) second = fmax(second, tops[at] == top ? parts[at].second : parts[at].peak);
    second = team.reduce(second, higher);

    float* sketch = sketches + row * (3 + NODES);
    if (!(peak > -infinity() && peak < infinity())) {
        if (team.lane < 3 + NODES) sketch[team.lane] = __uint_as_float(0x7FC00000u);
        return;
    }
    const bool is_certain = !(second > -infinity());
    if (team.lane == 0) {
        const Real of_label = listed(widen(logits[row * classes + label]), peak);
        sketch[0] = top, sketch[1] = peak - second, sketch[2] = is_certain && label != top ? 0 : of_label - second;
    }
    if (team.lane >= NODES) return;
    const Real rate = rate_of(team.lane);
    double sum = is_certain ? classes - 1 : 0;
    for (Index at = 0; at < count && !is_certain; ++at) {
        const Chunk& part = parts[at];
        if (part.second > -infinity()) sum += part.sums[team.lane] * two_to_the((part.second - second) * rate);
        if (tops[at] != top) sum += two_to_the((part.peak - second) * rate);
    }
    sketch[3 + team.lane] = log1p(Real(sum - 1));
}
