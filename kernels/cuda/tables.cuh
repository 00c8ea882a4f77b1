// Sums that any thread may add to in any order, and that still repeat to the bit.
//
// Float atomics would round differently from run to run. So a sum is a long integer, in limbs of
// LIMB_BITS that each have a 64-bit word to themselves. A double covers three limbs at most, and is
// added to them exactly, by integer atomics and with no carry. Light rows thus survive beside heavy
// ones, and 2^37 rows fit. Two more words count the terms that are +inf and -inf; NaN is both.
#pragma once
#include "keys.cuh"

constexpr int LIMB_BITS = 26;
constexpr double FAR = 700;  // as in tables.py

__device__ inline void add_to(Index* word, Index amount) { atomicAdd(reinterpret_cast<Bits*>(word), Bits(amount)); }

// Limb i of the sum is words[i * stride], and counts units of 2^(finest + i * LIMB_BITS).
__device__ __noinline__ void add_exactly(Index* words, int stride, int limbs, int finest, double term) {
    constexpr Bits HIDDEN_BIT = 1ull << 52, LIMB = (1ull << LIMB_BITS) - 1;
    const Index bits = __double_as_longlong(term);
    const int exponent = bits >> 52 & 2047;
    int shift = (exponent ? exponent : 1) - 1075 - finest;
    if (exponent == 2047 || shift + 53 > limbs * LIMB_BITS) {
        if (!(term < 0)) add_to(words + limbs * stride, 1);
        if (!(term > 0)) add_to(words + (limbs + 1) * stride, 1);
        return;
    }
    Bits rest = (bits & (HIDDEN_BIT - 1)) | (exponent ? HIDDEN_BIT : 0);
    if (shift < 0) rest = shift > -53 ? rest >> -shift : 0, shift = 0;
    words += shift / LIMB_BITS * stride;
    for (int offset = shift % LIMB_BITS; rest; rest >>= LIMB_BITS - offset, offset = 0, words += stride) {
        const Index part = rest << offset & LIMB;
        if (part) add_to(words, bits < 0 ? -part : part);
    }
}

// The terms of one slot.
struct Slot {
    Index* words;
    int copies, width, limbs, finest;

    __device__ void add(Index place, double term) const {
        if (term != 0) add_exactly(words + place * copies, width * copies, limbs, finest, term);
    }
};

// CardTables of tables.py. Small tables have several copies, so that few threads meet at a word.
// Copies lie side by side, as the cache takes a warp's atomics on neighbouring words together.
struct Tables {
    Index* words;         // [slots of all tables, limbs + 2, width, copies]
    const Index* starts;  // each table's first slot
    Index copies, limbs, width, finest;

    __device__ Slot slot(Index table, Index slot, Index row) const {
        const Index first = (starts[table] + slot) * (limbs + 2) * width * copies;
        return {words + first + (row & (copies - 1)), int(copies), int(width), int(limbs), int(finest)};
    }
};

#define TABLE_PARAMETERS(name)                                                                   \
    Index *name##_words, const Index *name##_starts, Index name##_copies, Index name##_limbs,    \
    Index name##_width, Index name##_finest
#define TABLES(name) Tables{name##_words, name##_starts, name##_copies, name##_limbs, name##_width, name##_finest}

// Raise a double to a value, of which NaN is the highest. Their bits are in the order of integers
// above 0, and in its reverse below.
__device__ inline void raise_to(double* greatest, double value) {
    if (value <= *greatest) return;
    const Index bits = value == value ? __double_as_longlong(value) : 0x7FF8000000000000ll;
    if (bits >= 0) atomicMax(reinterpret_cast<Index*>(greatest), bits);
    else atomicMin(reinterpret_cast<Bits*>(greatest), Bits(bits));
}

enum Fault { INVALID = 0, FAR_LABEL = 2 };  // places in Faults

__device__ inline void note_fault(Index* faults, Fault fault, Index number) {
    add_to(faults + fault, 1);
    atomicMin(faults + fault + 1, number);
}
