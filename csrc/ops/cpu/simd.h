// Vectors as wide as the instruction set being compiled for. Arithmetic comes from the compiler's vector
// extensions; intrinsics appear only where it would otherwise choose slow instructions.
#pragma once

#include <cstring>
#include <utility>

#include "ops/common.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace wcacl::cpu::WCACL_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Lanes = std::make_integer_sequence<uint32_t, kLanes>;

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t padded(int64_t size) { return ceil_div(size, kLanes) * kLanes; }

template <uint32_t... Lane>
constexpr Words lane_numbers(std::integer_sequence<uint32_t, Lane...>) {
  return Words{Lane...};
}

// first, first + 1, ...
inline Words count_from(int64_t first) { return lane_numbers(Lanes{}) + uint32_t(first); }

inline Words widen(HalfWords x) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(x)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

inline HalfWords narrow(Words x) {
#if defined(__AVX512F__)
  return HalfWords(_mm512_maskz_cvtepi32_epi16(0xFFFF, __m512i(x)));
#elif defined(__AVX2__)
  return HalfWords(
      _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
#else
  return __builtin_convertvector(x, HalfWords);
#endif
}

// Loads and stores touch the first `n` lanes only. A load sets the others to zero.
template <class Vector, class Scalar>
inline Vector read_lanes(const Scalar* from, int n) {
  Vector x{};
  std::memcpy(&x, from, unsigned(n) * sizeof(Scalar));
  return x;
}

inline Vec load(const float* from, int n = kLanes) { return read_lanes<Vec>(from, n); }
inline Vec load(const BFloat16* from, int n = kLanes) {
  return Vec(widen(read_lanes<HalfWords>(from, n)) << 16);
}

inline void store(float* to, Vec x, int n = kLanes) { std::memcpy(to, &x, unsigned(n) * sizeof(float)); }

inline void store(BFloat16* to, Vec x, int n = kLanes) {
  const Words bits = Words(x);
  const Words nearest_even = (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
  const HalfWords halves = narrow(x == x ? nearest_even : Words{} + 0x7FC0u);
  std::memcpy(to, &halves, unsigned(n) * sizeof(BFloat16));
}

inline Vec load(const Float16* from, int n = kLanes) {
  const HalfWords halves = read_lanes<HalfWords>(from, n);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(halves));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(halves));
#else
  const Words bits = widen(halves), shifted = (bits & 0x7FFFu) << 13;
  const Words finite = Words(Vec(shifted) * 0x1p112f);  // moves the exponent's bias from 15 to 127
  return Vec((shifted >= 0x7C00u << 13 ? shifted | 0x7F800000u : finite) | (bits & 0x8000u) << 16);
#endif
}

inline void store(Float16* to, Vec x, int n = kLanes) {
#if defined(__AVX512F__)
  const auto halves = _mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const auto halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  const Words bits = Words(x) & 0x7FFFFFFFu;
  const Vec size = Vec(bits);
  const Words normal = (bits - (112u << 23) + 0xFFFu + ((bits >> 13) & 1u)) >> 13;  // to nearest even
  const Words subnormal = Words(size + 0.5f) - 0x3F000000u;  // the sum rounds to multiples of 2^-24
  const Words not_finite = x == x ? Words{} + 0x7C00u : Words{} + 0x7E00u;
  const Words magnitude = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : not_finite;
  const HalfWords halves = narrow(magnitude | (Words(x) >> 16 & 0x8000u));
#endif
  std::memcpy(to, &halves, unsigned(n) * sizeof(Float16));
}

inline Words load_flags(const uint8_t* from, int n) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu8_epi32(0xFFFF, __m128i(read_lanes<Bytes>(from, n))));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read_lanes<int64_t>(from, n))));
#else
  return __builtin_convertvector(read_lanes<Bytes>(from, n), Words);
#endif
}

// For an array that may be null.
template <class T>
inline Vec load_or_zero(const T* array, int64_t at, int n) {
  return array ? load(array + at, n) : Vec{};
}

// Zeros stand for whatever lies beyond `width`.
template <class T>
inline Vec load_within(const T* row, int64_t at, int64_t width) {
  return at + kLanes <= width ? load(row + at) : at < width ? load(row + at, int((width - at) % kLanes)) : Vec{};
}

inline Ints load_words(const float* from) { return read_lanes<Ints>(from, kLanes); }

inline void add_to(float* to, Vec x) { store(to, load(to) + x); }

// Calls body(i, n) for each vector of [0, size). It is inlined twice, so the main loop's n is constant.
template <class Body>
__attribute__((flatten)) inline void each_vector(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, int((size - i) % kLanes));
}

// A sampled backward pass leaves many rows of a gradient zero. Any other row is told by its first vector.
template <class T>
inline bool is_zero(const T* row, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const Words magnitudes = Words(load_within(row, i, width)) << 1, none{};
    if (std::memcmp(&magnitudes, &none, sizeof(none))) return false;
  }
  return true;
}

template <class T>
inline void set_to_zero(T* row, int64_t width) {
  std::memset(static_cast<void*>(row), 0, width * sizeof(T));
}

inline Vec first_lanes(Vec x, int n) { return n == kLanes ? x : count_from(0) < uint32_t(n) ? x : Vec{}; }

inline float sum(Vec x) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) x[lane] += x[lane + half];
  }
  return x[0];
}

inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec abs(Vec x) { return Vec(Words(x) & 0x7FFFFFFFu); }

inline Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// Each word holds two 16-bit integers.
inline Ints dot_of_pairs(Ints a, Ints b) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  return (Ints(Words(a) << 16) >> 16) * (Ints(Words(b) << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

// After each sum of a tile of integers. Otherwise the compiler makes all products first, and has to spill them.
inline void keep_in_register([[maybe_unused]] Ints& sum) {
#ifdef __AVX2__
  asm("" : "+v"(sum));
#endif
}

// 2^x for x <= 0, to a relative error of 2e-7. It is 0 below 2^-64, so later products are never denormal.
inline Vec exp2(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the lowest bits
  const Vec rounded = x + kRounder;
  const Vec f = x - (rounded - kRounder);  // in [-1/2, 1/2]
  const Vec power =                        // a minimax fit
      1.0f + f * (0.693146978f +
                  f * (0.240222421f + f * (0.0555073375f + f * (0.00967151305f + f * 0.00132647273f))));
  return x < -64.0f ? Vec{} : power * Vec(Words(rounded) << 23);
}

constexpr float kLog2E = 1.44269504f;

// These lanes of a and b, which are numbered one after the other.
template <uint32_t... Lane>
inline Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, Words{Lane...});
#endif
}

// Interleaves the lanes of a and b, starting at lane First.
template <uint32_t First, uint32_t... Lane>
inline Vec zip(Vec a, Vec b, std::integer_sequence<uint32_t, Lane...>) {
  return shuffle<(First + Lane / 2 + Lane % 2 * kLanes)...>(a, b);
}

// Transposes a square of kLanes x kLanes by perfect shuffles. The rows of `to` are written in order.
inline void transpose_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // shuffles across halves are slow there, so loads do that part
  for (int half = 0; half < 8; half += 4) {
    Vec rows[4];
    for (int i = 0; i < 4; ++i) {
      rows[i] = _mm256_loadu2_m128(from + (i + 4) * from_stride + half, from + i * from_stride + half);
    }
    const Vec low02 = _mm256_unpacklo_ps(rows[0], rows[2]), high02 = _mm256_unpackhi_ps(rows[0], rows[2]);
    const Vec low13 = _mm256_unpacklo_ps(rows[1], rows[3]), high13 = _mm256_unpackhi_ps(rows[1], rows[3]);
    store(to + (half + 0) * to_stride, _mm256_unpacklo_ps(low02, low13));
    store(to + (half + 1) * to_stride, _mm256_unpackhi_ps(low02, low13));
    store(to + (half + 2) * to_stride, _mm256_unpacklo_ps(high02, high13));
    store(to + (half + 3) * to_stride, _mm256_unpackhi_ps(high02, high13));
  }
#else
  Vec rows[kLanes], zipped[kLanes];
  for (int i = 0; i < kLanes; ++i) rows[i] = load(from + i * from_stride);
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], Lanes{});
      zipped[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], Lanes{});
    }
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
  for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, rows[i]);
#endif
}

}  // namespace wcacl::cpu::WCACL_ISA
