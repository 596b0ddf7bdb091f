#pragma once

#include "ops/cpu/parallel.h"

namespace wcacl::cpu::WCACL_ISA {

struct Normal {
  Vec density, distribution;
};

// The standard normal at x, by Abramowitz and Stegun's formula 26.2.17 (error below 7.5e-8).
inline Normal normal(Vec x) {
  const Vec density = 0.39894228f * exp2(x * x * (-0.5f * kLog2E));
  const Vec t = 1.0f / (1.0f + 0.2316419f * abs(x));
  const Vec tail =
      density * t *
      (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  return {density, x < 0.0f ? tail : 1.0f - tail};
}

template <class T>
void gelu(int64_t rows, int64_t width, const T* x, const T* bias, T* out) {
  each_row(rows, width, [=](int64_t row) {
    const int64_t at = row * width;
    each_vector(width, [=](int64_t i, int n) {
      const Vec z = load(x + at + i, n) + load(bias + i, n);
      store(out + at + i, z * normal(z).distribution, n);
    });
  });
}

template <class T>
void gelu_backward(int64_t rows, int64_t width, const T* grad, const T* x, const T* bias, T* grad_x,
                   T* grad_bias) {
  sum_over_rows(rows, width, 1, grad_bias, [=](int64_t row, float* sums) {
    const int64_t at = row * width;
    if (is_zero(grad + at, width)) return set_to_zero(grad_x + at, width);
    each_vector(width, [=](int64_t i, int n) {
      const Vec z = load(x + at + i, n) + load(bias + i, n);
      const auto [density, distribution] = normal(z);
      const Vec grad_z = load(grad + at + i, n) * (distribution + z * density);
      store(grad_x + at + i, grad_z, n);
      add_to(sums + i, grad_z);
    });
  });
}

template <class T>
void geglu(int64_t rows, int64_t width, const T* x, T* out) {
  each_row(rows, width, [=](int64_t row) {
    const T *input = x + 2 * row * width, *gate = input + width;
    each_vector(width, [=](int64_t i, int n) {
      const Vec z = load(input + i, n);
      store(out + row * width + i, z * normal(z).distribution * load(gate + i, n), n);
    });
  });
}

template <class T>
void geglu_backward(int64_t rows, int64_t width, const T* grad, const T* x, T* grad_x) {
  each_row(rows, width, [=](int64_t row) {
    const int64_t input = 2 * row * width, gate = input + width;
    if (is_zero(grad + row * width, width)) return set_to_zero(grad_x + input, 2 * width);
    each_vector(width, [=](int64_t i, int n) {
      const Vec g = load(grad + row * width + i, n), z = load(x + input + i, n);
      const auto [density, distribution] = normal(z);
      store(grad_x + input + i, g * load(x + gate + i, n) * (distribution + z * density), n);
      store(grad_x + gate + i, g * z * distribution, n);
    });
  });
}

}  // namespace wcacl::cpu::WCACL_ISA
