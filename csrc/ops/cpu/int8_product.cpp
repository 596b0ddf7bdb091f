// The product of two quantised matrices, in exact integers, scaled back to floats as it is written. Compiled
// once per instruction set, with and without VNNI: see kernels.cpp for what that forbids.
#include "ops/cpu/parallel.h"

namespace wcacl::cpu::WCACL_ISA {
namespace {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kVnni = true;  // multiplies four unsigned bytes by four signed ones
#else
constexpr bool kVnni = false;  // AVX2's product of bytes saturates, so they are widened to pairs of 16 bits
#endif

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

// sums + the dot product of each word of a with that of b.
inline Ints dot(Ints sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#else
  return sums + dot_of_pairs(a, b);
#endif
}

constexpr int kRows = kLanes == 16 ? 8 : 6, kVectors = kLanes == 16 ? 3 : 2;  // of a tile, in registers
constexpr int kColumns = kVectors * kLanes, kTile = kRows * kVectors;
constexpr int kStagedWords = kVnni ? 1 : 2;  // for each stored one
// If a tile is as wide as a panel, it reads b where that lies, and the second cache keeps up with it.
// Otherwise each piece of b is staged, and fits the first cache.
constexpr bool kStagesB = !kVnni || kColumns != kInt8Panel;
constexpr int64_t kPieceGroups = kStagesB ? min(6144 / (kColumns * kStagedWords), 192) : 384;
constexpr int64_t kBlockRows = (kStagesB ? 2 : 4) * kInt8Panel, kStripColumns = 4 * kBlockRows;
constexpr int64_t kTasksPerThread = 8;
constexpr int32_t kUnsigned = kVnni ? int32_t(0x80808080u) : 0;  // flipping these bits adds 128 to each byte
static_assert(kInt8Panel % kRows == 0 && kInt8Panel % kColumns == 0);

// Copies Width lines of a panel into the form and the order in which `dot` takes them. A vector that is wider
// than that reads into the next group, and spills into what is written next.
template <int Width>
void stage(int64_t groups, const float* from, int32_t flipped, float* to) {
  for (int64_t g = 0; g < groups; ++g, from += kInt8Panel, to += kStagedWords * Width) {
#pragma GCC unroll 3
    for (int i = 0; i < Width; i += kLanes) {
      const Ints words = load_words(from + i);
      store(to + i, kVnni ? Vec(words ^ flipped) : Vec(Shorts(Words(words) << 8) >> 8));
    }
#pragma GCC unroll 3
    for (int i = 0; i < Width && !kVnni; i += kLanes) {
      store(to + Width + i, Vec(Shorts(load_words(from + i)) >> 8));
    }
  }
}

// What making a's bytes unsigned adds to each column's sums.
struct Excess {
  Ints columns[kVectors]{};

  Excess(int64_t groups, const float* b) {
    for (int64_t g = 0; g < groups && kVnni; ++g, b += kColumns) {
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) columns[v] = dot(columns[v], Ints{} + kUnsigned, load_words(b + v * kLanes));
    }
  }
};

// Inlined, it would lose registers to the loops around it.
__attribute__((noinline)) void multiply_tile(int64_t groups, const float* a, const float* b, const Excess& excess,
                                             bool add, float* sums) {
  Ints tile[kTile];
#pragma GCC unroll 24
  for (int t = 0; t < kTile; ++t) {
    tile[t] = (add ? load_words(sums + t * kLanes) : Ints{}) - excess.columns[t % kVectors];
  }
#pragma GCC unroll 1  // unrolled, it runs out of registers
  for (int64_t k = 0; k < groups * kStagedWords; ++k, a += kRows, b += kColumns) {
#pragma GCC unroll 24
    for (int t = 0; t < kTile; ++t) {
      tile[t] = dot(tile[t], Ints{} + read_lanes<int32_t>(a + t / kVectors, 1), load_words(b + t % kVectors * kLanes));
      keep_in_register(tile[t]);
    }
  }
#pragma GCC unroll 24
  for (int t = 0; t < kTile; ++t) {
    const Ints total = tile[t];  // cast to floats, the tile would be kept twice, once as each type
    std::memcpy(sums + t * kLanes, &total, sizeof(total));
  }
}

template <class T>
struct Product {
  Quantised a, b;
  T* out;
  bool add;

  void write_tile(int64_t top, int64_t left, const float* sums) const {
    const float* row_scales = line_of(a, top) + a.groups * kInt8Panel;
    const float* column_scales = line_of(b, left) + b.groups * kInt8Panel;
    for (int64_t row = 0; row < min(kRows, a.lines - top); ++row) {
      T* to = out + (top + row) * b.lines + left;
      each_vector(min(kColumns, b.lines - left), [&](int64_t i, int n) {
        const Vec exact = __builtin_convertvector(load_words(sums + row * kColumns + i), Vec);
        const Vec scaled = exact * (row_scales[row] * load(column_scales + i));
        store(to + i, add ? load(to + i, n) + scaled : scaled, n);
      });
    }
  }

  static constexpr int64_t kPiece = kPieceGroups * kStagedWords;
  static constexpr int64_t kMemory = (kBlockRows + kColumns) * kPiece + kBlockRows * kStripColumns + 16;

  void multiply_block(int64_t top, int64_t first_column, int64_t end_column, float* memory) const {
    float *staged_b = memory, *all_sums = staged_b + kColumns * kPiece;
    float* staged_a = all_sums + kBlockRows * kStripColumns;
    const int64_t height = min(kBlockRows, a.lines - top);
    const int64_t step = ceil_div(a.groups, ceil_div(a.groups, kPieceGroups));  // even parts
    for (int64_t g = 0; g < a.groups; g += step) {
      const int64_t groups = min(step, a.groups - g), words = groups * kStagedWords;
      const bool is_last = g + groups == a.groups;
      for (int64_t row = 0; row < height; row += kRows) {
        stage<kRows>(groups, line_of(a, top + row) + g * kInt8Panel, kUnsigned, staged_a + row * words);
      }
      float* sums = all_sums;
      for (int64_t left = first_column; left < end_column; left += kColumns) {
        const float* piece = line_of(b, left) + g * kInt8Panel;
        if constexpr (kStagesB) stage<kColumns>(groups, piece, 0, staged_b), piece = staged_b;
        const Excess excess(groups, piece);
        for (int64_t row = 0; row < height; row += kRows) {
          if (is_last) prefetch_tile(top + row, left);
          multiply_tile(groups, staged_a + row * words, piece, excess, g > 0, sums);
          if (is_last) write_tile(top + row, left, sums);
          if (step < a.groups) sums += kRows * kColumns;
        }
      }
    }
  }

  void prefetch_tile(int64_t top, int64_t left) const {
    for (int64_t row = top; row < min(top + kRows, a.lines); ++row) {
      for (int64_t i = left; i < min(left + kColumns, b.lines); i += 64 / sizeof(T)) {
        __builtin_prefetch(out + row * b.lines + i);
      }
    }
  }

  void run() const {
    const int64_t threads = omp_get_max_threads(), blocks = ceil_div(a.lines, kBlockRows);
    const int64_t wanted = min(ceil_div(kTasksPerThread * threads, blocks), b.panels);
    const int64_t width = min(b.panels / wanted * kInt8Panel, kStripColumns);
    float* memory = scratch(threads * kMemory);
#pragma omp parallel for schedule(dynamic) collapse(2) if (b.lines * b.depth >= kParallelSize)
    for (int64_t top = 0; top < a.lines; top += kBlockRows) {
      for (int64_t left = 0; left < b.lines; left += width) {
        multiply_block(top, left, min(left + width, b.lines), memory + omp_get_thread_num() * kMemory);
      }
    }
  }
};

}  // namespace

void int8_product(DType dtype, Quantised a, Quantised b, void* out, bool add) {
  if (dtype == DType::bf16) return Product<BFloat16>{a, b, static_cast<BFloat16*>(out), add}.run();
  Product<float>{a, b, static_cast<float*>(out), add}.run();
}

}  // namespace wcacl::cpu::WCACL_ISA
