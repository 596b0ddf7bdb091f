#include "ops/cuda/launch.cuh"

namespace wcacl::cuda {
namespace {

__global__ void optimizer_kernel(DType grad_dtype, OptimizerStep step) {
  // Powers in double precision are slow, so one thread works them out for its block.
  __shared__ Coefficients shared;
  if (threadIdx.x == 0) shared = make_coefficients(step);
  __syncthreads();
  Coefficients c = shared;
  int64_t segment = -1, end = 0;
  const bool has_moments = step.rule != Rule::sgd;

  each_index(step.size, [&](int64_t i) {
    if (i >= end) {  // a thread's indices rise, so it meets each segment at most once
      while (i >= end) end = end_of_segment(step, ++segment);
      c = in_segment(shared, step, segment);
    }
    if (!c.skip) {
      float weight = step.weights[i];
      float first = has_moments ? step.first[i] : 0, second = has_moments ? step.second[i] : 0;
      update(c, load(step.grad, grad_dtype, i), weight, first, second, [](float x) { return sqrtf(x); });
      step.weights[i] = weight;
      if (has_moments) {
        step.first[i] = first;
        step.second[i] = second;
      }
      if (step.copy) store(step.copy, step.copy_dtype, i, weight);
    }
    if (step.clear_grad) store(step.grad, grad_dtype, i, 0);
  });
}

}  // namespace

void optimizer_step(Stream stream, DType grad_dtype, const OptimizerStep& step) {
  launch(stream, step.size, optimizer_kernel, grad_dtype, step);
}

}  // namespace wcacl::cuda
