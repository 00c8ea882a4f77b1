// The sums of exponentials that a row's scores and derivatives are made of.
#pragma once
#include "load.cuh"

constexpr Real LN_2 = 0.6931471805599453;
constexpr Real LOG2_E = 1.4426950408889634;
constexpr Real LEAST_EXPONENT = sizeof(Real) == 4 ? -60 : -500;  // as on the CPU

// exp2 is the same instruction, and three more to give subnormal results, which no sum would feel.
__device__ inline float two_to_the(float x) {
#ifdef __CUDACC_RTC__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return exp2(x);
#endif
}

// Inlined once for each logit, it would spill registers.
__device__ __noinline__ double two_to_the(double x) { return exp2(x); }

// Sums over all classes but the top one, of e = 2^x with x = rate * (logit - peak).
template <bool DERIVATIVES>
struct Moments {
    Real e = 0, ee = 0, ex = 0, exx = 0, exxx = 0, exxxx = 0;

    // For derivatives only a masked class is nothing: a saturated row's slope must keep its sign.
    __device__ static Real bounded(Real x) { return DERIVATIVES ? fmax(x, LEAST_EXPONENT) : x; }

    __device__ void add(Real x) {
        const Real exponent = bounded(x), power = two_to_the(exponent);
        if constexpr (DERIVATIVES) {
            const Real term = x > -infinity() ? power : 0, first = term * exponent, second = first * exponent;
            e += term, ex += first, exx += second, exxx += second * exponent;
            exxxx += second * exponent * exponent;
        } else {
            e += power, ee += power * power;
        }
    }

    // Classes that equal the peak, and so have x = 0.
    __device__ void add_ties(int count) { e += count, ee += count; }

    // Add sums that were taken about another peak, whose own x is `shift`.
    __device__ void add_shifted(const Moments& part, Real shift) {
        if (!(shift > -infinity())) return;
        shift = bounded(shift);
        const Real scale = two_to_the(shift);
        e += scale * part.e;
        ee += scale * scale * part.ee;
        ex += scale * (part.ex + shift * part.e);
        exx += scale * (part.exx + shift * (2 * part.ex + shift * part.e));
        exxx += scale * (part.exxx + shift * (3 * part.exx + shift * (3 * part.ex + shift * part.e)));
        exxxx += scale * (part.exxxx + shift * (4 * part.exxx + shift * (6 * part.exx + shift * (4 * part.ex + shift * part.e))));
    }

    template <int LANES>
    __device__ void share(const Team<LANES>& team) {
        e = team.sum(e);
        if constexpr (DERIVATIVES) {
            ex = team.sum(ex), exx = team.sum(exx), exxx = team.sum(exxx), exxxx = team.sum(exxxx);
        } else {
            ee = team.sum(ee);
        }
    }
};
