// The CPU kernels, as a table with one copy per instruction set. Arrays are dense and row-major, and all
// arithmetic is in fp32. Sums run in a fixed order, so no result depends on the number of threads.
#pragma once

#include "ops/dropout.h"
#include "ops/optimizer.h"
#include "ops/reptile.h"
#include "ops/spans.h"

namespace wcacl::cpu {

struct Packing {
  const int32_t* offsets;  // [sequences + 1]
  int64_t sequences, max_length, heads, head_size;
  // Only first tokens ask: q is [sequences, H] and kv [tokens, 2H]. Otherwise both are the one [tokens, 3H].
  bool first_only;
};

// How positions enter attention. A null pointer leaves that way out. A distance is a key's position minus a
// query's, and a table by distance has distance 0 in the middle.
struct Positions {
  int64_t window;              // a query sees the keys up to this far away
  int64_t scale_factor;        // scores are divided by the root of this times the head size
  const float *cos, *sin;      // [tokens, head size / 2]: the angles by which q and k are turned
  int64_t distances;           // odd, and enough for the longest sequence; 0 without a table by distance
  const float* distance_bias;  // [heads, distances]
  const int32_t* index;        // [distances]: a row of the two arrays below
  int64_t relative_rows;
  const void *relative_keys, *relative_queries;  // [relative rows, H], in the type of q
};

// A matrix in any layout.
struct Factor {
  const float* data;
  int64_t row_stride, column_stride;
};

// out [rows, columns] = left [rows, depth] right [depth, columns], plus itself if `add`. No size is 0.
using FloatProduct = void(DType always_fp32, int64_t rows, int64_t depth, int64_t columns, Factor left,
                          Factor right, float* out, bool add);

// Sequence s is rows offsets[s] to offsets[s + 1], and takes the weights numbered slots[s], or none for -1.
struct Routes {
  const int32_t *offsets, *slots;
  int64_t sequences, rank;
};

constexpr int kInt8Panel = 48, kInt8Block = 64;

// A matrix [lines, depth] in int8, with a scale for each line; a product sums over the depth. The data is
// [panels, groups + 1, kInt8Panel] words: for each line of a panel, its groups of four bytes and then its scale.
// Each kInt8Block of the depth makes 16 groups, of which group j holds elements j, j + 16, j + 32 and j + 48.
// Zeros fill the last panel and the last block.
struct Quantised {
  float* data;  // typed as the scales are
  int64_t lines, depth, panels, groups;
};

WCACL_SHARED float* line_of(const Quantised& matrix, int64_t line) {
  return matrix.data + line / kInt8Panel * (matrix.groups + 1) * kInt8Panel + line % kInt8Panel;
}

// out [a's lines, b's lines] in fp32 or bf16 = a times the transpose of b, plus itself if `add`.
using Int8Product = void(DType, Quantised a, Quantised b, void* out, bool add);

// LayerNorm(dropout(x + bias) + residual). Any of x, bias and shift may be null. So may `total`, the rows
// before LayerNorm, and `normed` [rows, width] and `inverse_std` [rows], which the backward pass needs.
template <class T, class Residual>
using LayerNorm = void (*)(int64_t rows, int64_t width, Mask, float eps, const T* x, const Residual* residual,
                           const T* bias, const T* weight, const T* shift, T* out, T* normed,
                           float* inverse_std, Residual* total);

// `grad_vectors` is [3, width]: bias, weight, shift. `grad_x` and `grad_total` may be null.
template <class T, class Residual>
using LayerNormBackward = void (*)(int64_t rows, int64_t width, Mask, const T* grad, const T* normed,
                                   const float* inverse_std, const T* weight, T* grad_x,
                                   Residual* grad_residual, T* grad_vectors, const Residual* grad_total);

template <class T>
struct Kernels {
  void (*dropout)(int64_t rows, int64_t width, Mask, const T* x, T* out);
  void (*gelu)(int64_t rows, int64_t width, const T* x, const T* bias, T* out);
  void (*gelu_backward)(int64_t rows, int64_t width, const T* grad, const T* x, const T* bias, T* grad_x,
                        T* grad_bias);
  void (*geglu)(int64_t rows, int64_t width, const T* x, T* out);  // x is twice as wide
  void (*geglu_backward)(int64_t rows, int64_t width, const T* grad, const T* x, T* grad_x);
  LayerNorm<T, T> layer_norm;
  LayerNormBackward<T, T> layer_norm_backward;
  LayerNorm<T, float> stream_layer_norm;
  LayerNormBackward<T, float> stream_layer_norm_backward;
  // `bias` may be null. The gradient of an input that is null is null too.
  void (*attention)(Packing, Mask, const T* q, const T* kv, const T* bias, T* out, Positions);
  void (*attention_backward)(Packing, Mask, const T* grad, const T* q, const T* kv, const T* bias, T* grad_q,
                             T* grad_kv, T* grad_bias, Positions, float* grad_distance_bias,
                             T* grad_relative_keys, T* grad_relative_queries);
  void (*column_peaks)(int64_t rows, int64_t width, const T* x, float* peaks);  // the largest magnitudes
  // Given the column peaks of both factors of a product, it smooths and rotates first. They may be null.
  void (*quantise_rows)(const T* x, const float* own_peaks, const float* other_peaks, Quantised);
  // Multiplies each row by the root of its peak, and rotates the columns. `out` has whole blocks of rows.
  void (*rotate_columns)(int64_t rows, int64_t width, const T* x, const float* peaks, T* out);
  void (*quantise_columns)(const T* x, const float* peaks, Quantised);  // x is [depth, lines]
  // y += x down [slots, inputs, rank] up [slots, rank, outputs], by way of `waist` [rows, rank]. The rows of
  // the fp32 arrays are padded to whole vectors, here and below.
  void (*low_rank)(Routes, int64_t inputs, int64_t outputs, const T* x, float* down, float* up, float* waist,
                   T* y);
  // out [slots, rank, width] = the transpose of `waist` times x, over the rows of each slot.
  void (*low_rank_gradient)(Routes, int64_t slots, int64_t width, float* waist, const T* x, float* out);
  void (*optimizer_step)(OptimizerStep);  // T is the gradient's type; a copy must be bf16
  void (*squared_norm)(int64_t size, const T* x, float* out);
};

struct KernelTable {
  int lanes;  // floats in a vector
  Kernels<float> fp32;
  Kernels<BFloat16> bf16;
  // These are told their dtype, like their CUDA twins.
  void (*reptile)(DType always_fp32, ReptileStep);
  FloatProduct* int16_product;  // each factor must have a stride of 1
  void (*blend_logits)(DType, Blend, const void* logits, void* out);
  void (*blend_spans)(DType, Blend, SpanSearch);
};

// Uninitialised memory, aligned for any vector, that lasts until this thread's next call.
float* scratch(int64_t floats);

// For an output about to be filled. A large one is freshly mapped, and faulting it in by small pages would
// cost more than the kernel.
void prefer_huge_pages(void* data, int64_t bytes);

}  // namespace wcacl::cpu
