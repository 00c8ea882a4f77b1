// What NVRTC would provide to a .cu file, for g++. Each CUDA thread is a fiber; see runtime.cpp.
// Atomics are plain operations, as no thread is interrupted. Those on floats are left out, as their
// sums would not repeat.
#pragma once
#include <stddef.h>
#include <string.h>

#define __global__
#define __device__
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

struct dim3 { unsigned x, y, z; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
extern dim3 threadIdx, blockIdx;

void __syncthreads();
unsigned long long exchange(unsigned mask, unsigned long long bits, int distance);

template <class To, class From>
To same_bits(From from) {
    To to = 0;
    memcpy(&to, &from, sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
    return to;
}

template <class Value>
Value __shfl_xor_sync(unsigned mask, Value value, int distance) {
    return same_bits<Value>(exchange(mask, same_bits<unsigned long long>(value), distance));
}

inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float __half2float(unsigned short bits) {
    const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
    const float size = exponent == 31 ? (mantissa ? __builtin_nanf("") : __builtin_inff())
                       : exponent     ? __builtin_ldexpf(1024 + mantissa, exponent - 25)
                                      : __builtin_ldexpf(mantissa, -24);
    return bits >> 15 ? -size : size;
}
inline double __longlong_as_double(long long bits) { return same_bits<double>(bits); }
inline long long __double_as_longlong(double value) { return same_bits<long long>(value); }
inline void atomicAdd(unsigned long long* word, unsigned long long amount) { *word += amount; }
inline long long atomicMax(long long* word, long long value) {
    const long long old = *word;
    *word = value > old ? value : old;
    return old;
}
inline void atomicMin(long long* word, long long value) { *word = value < *word ? value : *word; }
inline void atomicMin(unsigned long long* word, unsigned long long value) { *word = value < *word ? value : *word; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

// Overloaded as in CUDA, under names that libm does not have.
#define exp2 emulated_exp2
#define log1p emulated_log1p
#define log emulated_log
#define fabs __builtin_fabs
#define ldexp __builtin_ldexp
#define rint __builtin_rint
#define fmin emulated_fmin
#define fmax emulated_fmax
inline float exp2(float x) { return __builtin_exp2f(x); }
inline double exp2(double x) { return __builtin_exp2(x); }
inline float log(float x) { return __builtin_logf(x); }
inline double log(double x) { return __builtin_log(x); }
inline float log1p(float x) { return __builtin_log1pf(x); }
inline double log1p(double x) { return __builtin_log1p(x); }
inline float fmin(float a, float b) { return __builtin_fminf(a, b); }
inline double fmin(double a, double b) { return __builtin_fmin(a, b); }
inline float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
inline double fmax(double a, double b) { return __builtin_fmax(a, b); }

// Kernels by name. `signature` spells out the parameters' C++ types, for card.py to check.
struct Kernel { const char *name, *signature; void (*call)(const long long* arguments); };
extern const Kernel kernels[];

template <size_t... places> struct Places {};

template <auto function> struct Entry;
template <class... Parameters, void (*function)(Parameters...)>
struct Entry<function> {
    template <size_t... places>
    static void spread(const long long* arguments, Places<places...>) {
        function((Parameters)arguments[places]...);
    }
    static void call(const long long* arguments) {
        spread(arguments, Places<__integer_pack(sizeof...(Parameters))...>{});
    }
    static const char* signature() { return __PRETTY_FUNCTION__; }
};
