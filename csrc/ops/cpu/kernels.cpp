// Compiled once per instruction set, into the namespace WCACL_ISA. The linker keeps one copy of each inline
// function with a given name, so these headers must call none from outside that namespace, such as std::min.
#include "ops/cpu/attention.h"
#include "ops/cpu/blend.h"
#include "ops/cpu/dropout.h"
#include "ops/cpu/gelu.h"
#include "ops/cpu/layer_norm.h"
#include "ops/cpu/low_rank.h"
#include "ops/cpu/optimizer.h"
#include "ops/cpu/product.h"
#include "ops/cpu/quantise.h"
#include "ops/cpu/reptile.h"
#include "ops/cpu/spans.h"

namespace wcacl::cpu::WCACL_ISA {

template <class T>
constexpr Kernels<T> kernels_for() {
  Kernels<T> kernels{};
  kernels.dropout = dropout<T>;
  kernels.gelu = gelu<T>;
  kernels.gelu_backward = gelu_backward<T>;
  kernels.geglu = geglu<T>;
  kernels.geglu_backward = geglu_backward<T>;
  kernels.layer_norm = layer_norm<T, T>;
  kernels.layer_norm_backward = layer_norm_backward<T, T>;
  kernels.stream_layer_norm = layer_norm<T, float>;
  kernels.stream_layer_norm_backward = layer_norm_backward<T, float>;
  kernels.attention = attention<T>;
  kernels.attention_backward = attention_backward<T>;
  kernels.column_peaks = column_peaks<T>;
  kernels.quantise_rows = quantise_rows<T>;
  kernels.rotate_columns = rotate_columns<T>;
  kernels.quantise_columns = quantise_columns<T>;
  kernels.low_rank = low_rank<T>;
  kernels.low_rank_gradient = low_rank_gradient<T>;
  kernels.optimizer_step = optimizer_step<T>;
  kernels.squared_norm = squared_norm<T>;
  return kernels;
}

extern constexpr KernelTable table{
    kLanes, kernels_for<float>(), kernels_for<BFloat16>(), reptile,
    product<Int16Panels>, blend_logits, blend_spans};

}  // namespace wcacl::cpu::WCACL_ISA
