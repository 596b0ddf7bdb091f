// From floats to the layout that the int8 product reads: see Quantised.
#pragma once

#include "ops/cpu/parallel.h"

namespace wcacl::cpu::WCACL_ISA {

constexpr int kBlockVectors = kInt8Block / kLanes, kBlockGroups = kInt8Block / 4;

// Compared as integers, NaN is the largest magnitude. So it reaches the scale, and from there the result.
inline Vec larger_magnitude(Vec peak, Vec x) {
  const Ints a = Ints(peak), b = Ints(abs(x));
  return Vec(a > b ? a : b);
}

inline Vec units_per_value(Vec peak) { return peak > 0.0f ? 127.0f / peak : Vec{}; }

// Rounds value(0) to value(3), which lie within ±127, into the four bytes of each word.
template <class Value>
inline Vec to_words(Value value) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
  Words words{};
#pragma GCC unroll 4
  for (int byte = 0; byte < 4; ++byte) words |= (Words(value(byte) + kRounder) & 0xFFu) << 8 * byte;
  return Vec(words);
}

template <uint32_t Distance, uint32_t... Lane>
inline Vec butterflies(Vec x, std::integer_sequence<uint32_t, Lane...> lanes) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    const Vec signs{(Lane & Distance ? -1.0f : 1.0f)...};
    return butterflies<2 * Distance>(shuffle<(Lane ^ Distance)...>(x, x) + signs * x, lanes);
  }
}

// Multiplies the vectors by Hadamard's matrix of ±1, each lane on its own.
template <int Count>
__attribute__((always_inline)) inline void rotate_across(Vec (&vectors)[Count]) {
#pragma GCC unroll 4
  for (int distance = 1; distance < Count; distance *= 2) {
#pragma GCC unroll 16
    for (int v = 0; v < Count; ++v) {
      if (v & distance) continue;
      const Vec a = vectors[v], b = vectors[v + distance];
      vectors[v] = a + b, vectors[v + distance] = a - b;
    }
  }
}

// Multiplies a block of one row by that matrix.
__attribute__((always_inline)) inline void rotate_block(Vec (&block)[kBlockVectors]) {
#pragma GCC unroll 16
  for (Vec& x : block) x = butterflies<1>(x, Lanes{});
  rotate_across(block);
}

// A block's rows are a square of 8 by 8, which is rotated one way and then the other, in registers.
template <class T>
void rotate_columns(int64_t rows, int64_t width, const T* x, const float* peaks, T* out) {
  constexpr int kSide = 8, kInALine = 64 / sizeof(T), kStrip = 128;  // a strip of a block fits the first cache
  static_assert(kSide * kSide == kInt8Block);
  each_row(ceil_div(rows, kInt8Block), kInt8Block * width, [=](int64_t block) {
    const int64_t top = block * kInt8Block;
    alignas(64) float factors[kInt8Block], halfway[kInt8Block][kStrip];
    for (int r = 0; r < kInt8Block; r += kLanes) {
      store(factors + r, sqrt(load_within(peaks, top + r, rows)) / float(kSide));
    }
    const T* ahead = x + (top + kInt8Block) * width;  // strips jump about, so the next block is fetched by hand
    for (int64_t left = 0; left < width; left += kStrip) {
      for (int first = 0; first < kInt8Block; first += kSide) {
        each_vector(min(kStrip, width - left), [&](int64_t i, int n) {
          for (int k = 0; k < kSide * kLanes; k += kInALine, ahead += kInALine) __builtin_prefetch(ahead, 0, 2);
          Vec line[kSide]{};
#pragma GCC unroll 8
          for (int k = 0, r = first; k < kSide; ++k, ++r) {
            if (top + r < rows) line[k] = factors[r] * load(x + (top + r) * width + left + i, n);
          }
          rotate_across(line);
#pragma GCC unroll 8
          for (int k = 0; k < kSide; ++k) store(halfway[first + k] + i, line[k]);
        });
      }
      for (int first = 0; first < kSide; ++first) {
        each_vector(min(kStrip, width - left), [&](int64_t i, int n) {
          Vec line[kSide];
#pragma GCC unroll 8
          for (int k = 0; k < kSide; ++k) line[k] = load(halfway[first + k * kSide] + i);
          rotate_across(line);
#pragma GCC unroll 8
          for (int k = 0; k < kSide; ++k) store(out + (top + first + k * kSide) * width + left + i, line[k], n);
        });
      }
    }
  });
}

template <class T>
void column_peaks(int64_t rows, int64_t width, const T* x, float* peaks) {
  const int64_t parts = min(omp_get_max_threads(), rows), stride = padded(width) + 16;
  float* partials = scratch(parts * stride);
  std::memset(partials, 0, parts * stride * sizeof(float));
  each_row(parts, rows * width / parts, [=](int64_t part) {
    float* own = partials + part * stride;
    for (int64_t row = part * rows / parts; row < (part + 1) * rows / parts; ++row) {
      each_vector(width, [=](int64_t i, int n) {
        store(own + i, larger_magnitude(load(own + i), load(x + row * width + i, n)));
      });
    }
  });
  each_vector(width, [=](int64_t i, int n) {
    Vec peak{};
    for (int64_t part = 0; part < parts; ++part) peak = larger_magnitude(peak, load(partials + part * stride + i));
    store(peaks + i, peak, n);
  });
}

// Fills `words`, and returns the row's scale. With `factors`, the row is multiplied by them and rotated.
template <class T>
float quantise_row(int64_t width, const T* row, const float* factors, float* buffer, float* words) {
  Vec peaks{};
  for (int64_t at = 0; at < width; at += kInt8Block) {
    Vec block[kBlockVectors];
#pragma GCC unroll 16
    for (int v = 0; v < kBlockVectors; ++v) block[v] = load_within(row, at + v * kLanes, width);
    if (factors) {
#pragma GCC unroll 16
      for (int v = 0; v < kBlockVectors; ++v) block[v] *= load(factors + at + v * kLanes);
      rotate_block(block);
    }
#pragma GCC unroll 16
    for (int v = 0; v < kBlockVectors; ++v) {
      peaks = larger_magnitude(peaks, block[v]);
      store(buffer + at + v * kLanes, block[v]);
    }
  }
  Vec peak{};
  for (int lane = 0; lane < kLanes; ++lane) peak = larger_magnitude(peak, Vec{} + peaks[lane]);
  const Vec units = units_per_value(peak);
  for (int64_t at = 0; at < width; at += kInt8Block) {
    for (int g = 0; g < kBlockGroups; g += kLanes) {
      const float* first = buffer + at + g;
      store(words + at / 4 + g, to_words([=](int byte) { return load(first + byte * kBlockGroups) * units; }));
    }
  }
  return peak[0] / 127;
}

template <class T>
void quantise_rows(const T* x, const float* own_peaks, const float* other_peaks, Quantised out) {
  const int64_t width = out.depth, groups = out.groups, stride = 4 * groups + kLanes * groups + 16;
  float* factors = scratch(4 * groups + omp_get_max_threads() * stride);
  for (int64_t i = 0; own_peaks && i < 4 * groups; i += kLanes) {
    const Vec own = load_within(own_peaks, i, width), other = load_within(other_peaks, i, width);
    const Vec balance = (own > 0.0f) & (other > 0.0f) ? sqrt(other) / sqrt(own) : Vec{} + 1.0f;
    store(factors + i, balance / __builtin_sqrtf(kInt8Block));  // which makes the rotation keep lengths
  }
  each_row(out.panels * kInt8Panel / kLanes, out.lines * width / kInt8Panel, [=](int64_t task) {
    float *buffer = factors + 4 * groups + omp_get_thread_num() * stride, *words = buffer + 4 * groups;
    float* to = line_of(out, task * kLanes);
    for (int64_t lane = 0, row = task * kLanes; lane < kLanes; ++lane, ++row) {
      float *own = words + lane * groups, &scale = to[groups * kInt8Panel + lane];
      if (row < out.lines) {
        scale = quantise_row(width, x + row * width, own_peaks ? factors : nullptr, buffer, own);
      } else {
        scale = 0, std::memset(own, 0, groups * sizeof(float));
      }
    }
    for (int64_t g = 0; g < groups; g += kLanes) transpose_square(words + g, groups, to + g * kInt8Panel, kInt8Panel);
  });
}

template <class T>
void quantise_columns(const T* x, const float* peaks, Quantised out) {
  const int64_t width = out.lines, lines = out.panels * kInt8Panel;
  float* units = scratch(lines);
  for (int64_t line = 0; line < lines; line += kLanes) {
    const Vec peak = load_within(peaks, line, width);
    store(units + line, units_per_value(peak));
    store(line_of(out, line) + out.groups * kInt8Panel, peak / 127.0f);
  }
  each_row(out.groups, 4 * width, [=](int64_t group) {
    const int64_t first_row = group / kBlockGroups * kInt8Block + group % kBlockGroups;
    for (int64_t top = 0; top < lines; top += kInt8Panel) {
      float* to = line_of(out, top) + group * kInt8Panel;
#pragma GCC unroll 12
      for (int64_t i = 0; i < kInt8Panel; i += kLanes) {
        store(to + i, to_words([=](int byte) {
                const int64_t row = first_row + byte * kBlockGroups;
                return row < out.depth ? load_within(x + row * width, top + i, width) * load(units + top + i) : Vec{};
              }));
      }
    }
  });
}

}  // namespace wcacl::cpu::WCACL_ISA
