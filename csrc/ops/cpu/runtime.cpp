#include "ops/cpu/runtime.h"

#include <sys/mman.h>

#include <atomic>
#include <stdexcept>

namespace wcacl::cpu {

namespace portable {
extern const KernelTable table;
Int8Product int8_product;
}  // namespace portable
namespace avx2 {
extern const KernelTable table;
Int8Product int8_product;
}  // namespace avx2
namespace avx512 {
extern const KernelTable table;
Int8Product int8_product;
}  // namespace avx512
namespace avx2_vnni {
Int8Product int8_product;
}
namespace avx512_vnni {
Int8Product int8_product;
}

namespace {

struct InstructionSet {
  std::string name;
  const KernelTable* table;
  Int8Product *int8_product, *with_vnni = nullptr;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", &avx512::table, avx512::int8_product});
    if (__builtin_cpu_supports("avx512vnni")) found.back().with_vnni = avx512_vnni::int8_product;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // every such CPU has F16C too
    found.push_back({"avx2", &avx2::table, avx2::int8_product});
#ifdef WCACL_AVX_VNNI
    if (__builtin_cpu_supports("avxvnni")) found.back().with_vnni = avx2_vnni::int8_product;
#endif
  }
#endif
  found.push_back({"portable", &portable::table, portable::int8_product});
  return found;
}

const std::vector<InstructionSet> supported = detect();
std::atomic<const InstructionSet*> chosen = &supported.front();
std::atomic<bool> vnni_is_allowed = true;

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : supported) names.push_back(set.name);
  return names;
}

std::string instruction_set() { return chosen.load()->name; }

void set_instruction_set(const std::string& name) {
  for (const auto& set : supported) {
    if (set.name == name) {
      chosen = &set;
      return;
    }
  }
  throw std::invalid_argument("this CPU has no instruction set named " + name);
}

const KernelTable& kernels() { return *chosen.load()->table; }

bool uses_vnni() { return vnni_is_allowed && chosen.load()->with_vnni; }
void allow_vnni(bool allowed) { vnni_is_allowed = allowed; }

void int8_product(DType dtype, Quantised a, Quantised b, void* out, bool add) {
  const InstructionSet& set = *chosen.load();
  (uses_vnni() ? set.with_vnni : set.int8_product)(dtype, a, b, out, add);
}

float* scratch(int64_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  const auto needed = size_t(floats / 16 + 1);
  if (lines.size() < needed) lines.assign(needed, {});
  return reinterpret_cast<float*>(lines.data());
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20, kAlwaysMapped = 32 << 20;  // malloc may reuse anything smaller
  if (bytes < kAlwaysMapped) return;
  const int64_t skipped = -reinterpret_cast<std::uintptr_t>(data) % kHugePage;
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace wcacl::cpu
