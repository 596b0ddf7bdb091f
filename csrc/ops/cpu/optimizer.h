#pragma once

#include "ops/cpu/parallel.h"

namespace wcacl::cpu::WCACL_ISA {

template <class T>
void update_range(OptimizerStep step, Coefficients c, int64_t start, int64_t end) {
  const bool has_moments = step.rule != Rule::sgd;
  T* grad = static_cast<T*>(step.grad);
  BFloat16* copy = static_cast<BFloat16*>(step.copy);

  each_flat_vector(end - start, [=](int64_t within, int n) {
    const int64_t i = start + within;
    if (!c.skip) {
      Vec weight = load(step.weights + i, n);
      Vec first = has_moments ? load(step.first + i, n) : Vec{};
      Vec second = has_moments ? load(step.second + i, n) : Vec{};
      update(c, load(grad + i, n), weight, first, second, [](Vec x) { return sqrt(x); });
      store(step.weights + i, weight, n);
      if (has_moments) {
        store(step.first + i, first, n);
        store(step.second + i, second, n);
      }
      if (copy) store(copy + i, weight, n);
    }
    if (step.clear_grad) store(grad + i, Vec{}, n);
  });
}

template <class T>
void optimizer_step(OptimizerStep step) {
  const Coefficients c = make_coefficients(step);
  for (int64_t segment = 0, start = 0; segment < step.segments; ++segment) {
    if (const int64_t end = end_of_segment(step, segment); end > start) {
      update_range<T>(step, in_segment(c, step, segment), start, end);
      start = end;
    }
  }
}

template <class T>
void squared_norm(int64_t size, const T* x, float* out) {
  const int64_t chunks = ceil_div(size, kChunk);
  float* partials = scratch(chunks);
  each_row(chunks, kChunk, [=](int64_t chunk) {
    Vec even{}, odd{};  // two chains of additions hide each other's latency
    each_vector(min(kChunk, size - chunk * kChunk), [=, &even, &odd](int64_t i, int n) {
      const Vec value = load(x + chunk * kChunk + i, n), next = even + value * value;
      even = odd;
      odd = next;
    });
    partials[chunk] = sum(even + odd);
  });
  double total = 0;
  for (int64_t chunk = 0; chunk < chunks; ++chunk) total += partials[chunk];
  *out = float(total);
}

}  // namespace wcacl::cpu::WCACL_ISA
