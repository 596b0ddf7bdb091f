// One optimiser step for one weight, or one vector of weights. The CPU and CUDA loops share it.
#pragma once

#include <math.h>

#include "ops/common.h"

namespace wcacl {

enum class Rule : int { adamax, adamw, sgd };

struct OptimizerStep {
  int64_t size;
  float* weights;
  void* grad;
  float *first, *second;  // the moments; null for SGD
  void* copy;             // of the new weights in 16 bits, or null
  DType copy_dtype;
  const float* controls;  // learning rate, step count from 1, gradient scale
  int64_t segments;
  const int64_t* starts;  // [segments], rising from 0. The last segment ends with the weights
  const float* factors;   // [segments, 2]: the multiple of the learning rate, and the weight decay
  Rule rule;
  double beta1, beta2, eps;
  bool clear_grad;
};

// What is the same for every weight. `in_segment` completes it.
struct Coefficients {
  Rule rule;
  bool skip;
  float grad_scale, lr, decay, rate, first_gain, beta2, second_gain, second_correction, eps;
};

WCACL_SHARED Coefficients make_coefficients(const OptimizerStep& step) {
  const double lr = step.controls[0], count = step.controls[1];
  Coefficients c;
  c.rule = step.rule;
  c.grad_scale = step.controls[2];
  c.skip = !(fabsf(c.grad_scale) < INFINITY);
  c.lr = float(lr);
  c.decay = 1;
  c.rate = float(step.rule == Rule::sgd ? lr : lr / (1 - pow(step.beta1, count)));
  c.first_gain = float(1 - step.beta1);
  c.beta2 = float(step.beta2);
  c.second_gain = float(1 - step.beta2);
  c.second_correction = float(1 / (1 - pow(step.beta2, count)));
  c.eps = float(step.eps);
  return c;
}

WCACL_SHARED Coefficients in_segment(Coefficients c, const OptimizerStep& step, int64_t segment) {
  const float multiple = step.factors[2 * segment], weight_decay = step.factors[2 * segment + 1];
  c.decay = 1 - c.lr * multiple * weight_decay;
  c.rate *= multiple;
  return c;
}

WCACL_SHARED int64_t end_of_segment(const OptimizerStep& step, int64_t segment) {
  const bool ends_sooner = segment + 1 < step.segments && step.starts[segment + 1] < step.size;
  return ends_sooner ? step.starts[segment + 1] : step.size;
}

template <class Real>
WCACL_SHARED Real magnitude(Real x) {
  return x < 0.0f ? -x : x;
}

// The moments of an idle weight decay for ever, and many CPUs are very slow on denormals.
template <class Real>
WCACL_SHARED Real flush_tiny(Real x) {
  return magnitude(x) < 1e-30f ? Real{} : x;
}

template <class Real, class Sqrt>
WCACL_SHARED void update(const Coefficients& c, Real grad, Real& weight, Real& first, Real& second,
                         Sqrt root) {
  Real direction = grad = grad * c.grad_scale;
  if (c.rule != Rule::sgd) first = flush_tiny(first + (grad - first) * c.first_gain);
  if (c.rule == Rule::adamax) {
    const Real decayed = second * c.beta2, latest = magnitude(grad) + c.eps;
    second = decayed > latest ? decayed : latest;
    direction = first / second;
  } else if (c.rule == Rule::adamw) {
    second = flush_tiny(second * c.beta2 + grad * grad * c.second_gain);
    direction = first / (root(second * c.second_correction) + c.eps);
  }
  weight = weight * c.decay - direction * c.rate;
}

}  // namespace wcacl
