// The module _kernels. It takes addresses and sizes on trust: wcacl_fast/ops checks the tensors behind them.
#include <omp.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <stdexcept>
#include <tuple>
#include <type_traits>

#include "ops/cpu/runtime.h"
#include "ops/cuda/kernels.h"

namespace py = pybind11;
using namespace wcacl;

namespace {

using Address = std::uintptr_t;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// How a kernel's parameter is spelt in Python, and read from there.
template <class T>
struct Argument {
  using Python = T;
  static T read(T value) { return value; }
};

template <class T>
struct Argument<T*> {
  using Python = Address;
  static T* read(Address address) { return at<T>(address); }
};

template <>
struct Argument<Mask> {
  using Python = std::tuple<double, Address, int64_t>;
  static Mask read(const Python& value) {
    const auto [p, key, site] = value;
    if (!(p >= 0 && p < 1)) throw std::invalid_argument("dropout must be at least 0 and below 1");
    return make_mask(p, at<const int64_t>(key), site);
  }
};

template <>
struct Argument<cpu::Packing> {
  using Python = std::tuple<Address, int64_t, int64_t, int64_t, int64_t, bool>;
  static cpu::Packing read(const Python& value) {
    const auto [address, sequences, tokens, heads, head_size, first_only] = value;
    const auto* offsets = at<const int32_t>(address);
    bool valid = offsets[0] == 0 && offsets[sequences] == tokens;
    int64_t max_length = 0;
    for (int64_t s = 0; s < sequences; ++s) {
      valid &= offsets[s + 1] > offsets[s];
      max_length = std::max(max_length, int64_t(offsets[s + 1]) - offsets[s]);
    }
    if (!valid) throw std::invalid_argument("offsets must rise strictly from 0 to the number of tokens");
    return {offsets, sequences, max_length, heads, head_size, first_only};
  }
};

template <>
struct Argument<cpu::Positions> {
  using Python =
      std::tuple<int64_t, int64_t, Address, Address, int64_t, Address, Address, int64_t, Address, Address>;
  static cpu::Positions read(const Python& value) {
    const auto [window, scale_factor, cos, sin, distances, bias, index, rows, keys, queries] = value;
    return {window,
            scale_factor,
            at<const float>(cos),
            at<const float>(sin),
            distances,
            at<const float>(bias),
            at<const int32_t>(index),
            rows,
            at<const void>(keys),
            at<const void>(queries)};
  }
};

template <>
struct Argument<cpu::Factor> {
  using Python = std::tuple<Address, int64_t, int64_t>;
  static cpu::Factor read(const Python& value) {
    const auto [address, row_stride, column_stride] = value;
    return {at<const float>(address), row_stride, column_stride};
  }
};

template <>
struct Argument<cpu::Routes> {
  using Python = std::tuple<Address, Address, int64_t, int64_t, int64_t, int64_t>;
  static cpu::Routes read(const Python& value) {
    const auto [offsets, slots, sequences, rows, n_slots, rank] = value;
    const cpu::Packing packing = Argument<cpu::Packing>::read({offsets, sequences, rows, 1, 1, false});
    const auto* chosen = at<const int32_t>(slots);
    if (sequences && *std::max_element(chosen, chosen + sequences) >= n_slots) {
      throw std::invalid_argument("slots must name weights that are there");
    }
    return {packing.offsets, chosen, sequences, rank};
  }
};

template <>
struct Argument<cpu::Quantised> {
  using Python = std::tuple<Address, int64_t, int64_t, int64_t, int64_t>;
  static cpu::Quantised read(const Python& value) {
    const auto [address, lines, depth, panels, groups] = value;
    return {at<float>(address), lines, depth, panels, groups};
  }
};

template <>
struct Argument<OptimizerStep> {
  using Python = std::tuple<int64_t, Address, Address, Address, Address, Address, int, Address, int64_t,
                            Address, Address, int, double, double, double, bool>;
  static OptimizerStep read(const Python& value) {
    const auto [size, weights, grad, first, second, copy, copy_dtype, controls, segments, starts, factors,
                rule, beta1, beta2, eps, clear_grad] = value;
    return {size,
            at<float>(weights),
            at<void>(grad),
            at<float>(first),
            at<float>(second),
            at<void>(copy),
            DType(copy_dtype),
            at<const float>(controls),
            segments,
            at<const int64_t>(starts),
            at<const float>(factors),
            Rule(rule),
            beta1,
            beta2,
            eps,
            clear_grad};
  }
};

template <>
struct Argument<ReptileStep> {
  using Python = std::tuple<int, int64_t, Address, Address, Address, float>;
  static ReptileStep read(const Python& value) {
    const auto [pass, size, weights, anchor, delta, rate] = value;
    return {Pass(pass), size, at<float>(weights), at<float>(anchor), at<float>(delta), rate};
  }
};

template <>
struct Argument<Blend> {
  using Python = std::tuple<int64_t, int64_t, int64_t, Address, bool>;
  static Blend read(const Python& value) {
    const auto [experts, rows, length, gate, hard] = value;
    return {experts, rows, length, at<const float>(gate), hard};
  }
};

template <>
struct Argument<SpanSearch> {
  using Python = std::tuple<Address, Address, Address, int64_t, Address, Address, Address>;
  static SpanSearch read(const Python& value) {
    const auto [start, end, mask, max_length, first, last, score] = value;
    return {at<const void>(start), at<const void>(end), at<const uint8_t>(mask), max_length,
            at<int64_t>(first),    at<int64_t>(last),   at<float>(score)};
  }
};

// Defines name(dtype, threads, *arguments).
template <class... Fp32, class... Bf16>
void def_cpu(py::module_& module, const char* name, void (*cpu::Kernels<float>::*fp32)(Fp32...),
             void (*cpu::Kernels<BFloat16>::*bf16)(Bf16...)) {
  const auto run = [=](int dtype, int threads, typename Argument<Fp32>::Python... arguments) {
    omp_set_num_threads(threads);
    if (DType(dtype) == DType::fp32) return (cpu::kernels().fp32.*fp32)(Argument<Fp32>::read(arguments)...);
    if (DType(dtype) == DType::bf16) return (cpu::kernels().bf16.*bf16)(Argument<Bf16>::read(arguments)...);
    throw std::invalid_argument("the CPU kernels take fp32 or bf16");
  };
  module.def(name, run, py::call_guard<py::gil_scoped_release>());
}

// With 0 threads it leaves their number as it is, for a caller that does not have PyTorch to ask.
template <class... Parameters>
void def_cpu(py::module_& module, const char* name, void (*cpu::KernelTable::*kernel)(DType, Parameters...)) {
  const auto run = [=](int dtype, int threads, typename Argument<Parameters>::Python... arguments) {
    if (threads > 0) omp_set_num_threads(threads);
    (cpu::kernels().*kernel)(DType(dtype), Argument<Parameters>::read(arguments)...);
  };
  module.def(name, run, py::call_guard<py::gil_scoped_release>());
}

template <class... Parameters>
void def_cpu(py::module_& module, const char* name, void (*kernel)(DType, Parameters...)) {
  const auto run = [=](int dtype, int threads, typename Argument<Parameters>::Python... arguments) {
    omp_set_num_threads(threads);
    kernel(DType(dtype), Argument<Parameters>::read(arguments)...);
  };
  module.def(name, run, py::call_guard<py::gil_scoped_release>());
}

// Defines name(dtype, device, stream, *arguments).
template <class... Parameters>
void def_cuda(py::module_& module, const char* name, void (*kernel)(cuda::Stream, DType, Parameters...)) {
  const auto run = [=](int dtype, int device, Address stream,
                       typename Argument<std::decay_t<Parameters>>::Python... arguments) {
    kernel({device, at<void>(stream)}, DType(dtype), Argument<std::decay_t<Parameters>>::read(arguments)...);
  };
  module.def(name, run, py::call_guard<py::gil_scoped_release>());
}

}  // namespace

#define DEF_CPU(name) def_cpu(module, #name, &cpu::Kernels<float>::name, &cpu::Kernels<BFloat16>::name)

PYBIND11_MODULE(_kernels, module) {
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("instruction_set", cpu::instruction_set);
  module.def("set_instruction_set", cpu::set_instruction_set);
  module.def("lanes", [] { return cpu::kernels().lanes; });
  module.def("uses_vnni", cpu::uses_vnni);
  module.def("allow_vnni", cpu::allow_vnni);

  DEF_CPU(dropout);
  DEF_CPU(gelu);
  DEF_CPU(gelu_backward);
  DEF_CPU(geglu);
  DEF_CPU(geglu_backward);
  DEF_CPU(layer_norm);
  DEF_CPU(layer_norm_backward);
  DEF_CPU(stream_layer_norm);
  DEF_CPU(stream_layer_norm_backward);
  DEF_CPU(attention);
  DEF_CPU(attention_backward);
  DEF_CPU(column_peaks);
  DEF_CPU(quantise_rows);
  DEF_CPU(rotate_columns);
  DEF_CPU(quantise_columns);
  DEF_CPU(low_rank);
  DEF_CPU(low_rank_gradient);
  DEF_CPU(optimizer_step);
  DEF_CPU(squared_norm);
  def_cpu(module, "reptile", &cpu::KernelTable::reptile);
  def_cpu(module, "int16_product", &cpu::KernelTable::int16_product);
  def_cpu(module, "int8_product", cpu::int8_product);
  def_cpu(module, "blend_logits", &cpu::KernelTable::blend_logits);
  def_cpu(module, "blend_spans", &cpu::KernelTable::blend_spans);

#ifdef WCACL_CUDA
  module.attr("has_cuda") = true;
  def_cuda(module, "cuda_optimizer_step", cuda::optimizer_step);
  def_cuda(module, "cuda_reptile", cuda::reptile);
  def_cuda(module, "cuda_blend_logits", cuda::blend_logits);
  def_cuda(module, "cuda_blend_spans", cuda::blend_spans);
#else
  module.attr("has_cuda") = false;
#endif
}
