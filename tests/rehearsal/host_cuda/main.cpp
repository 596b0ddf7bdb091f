// `main KERNEL DTYPE FIELD...` runs one kernel. The fields are those of its arguments, in order. A buffer is
// the name of a file, or "null". It is read into a block of exactly its size, and written back afterwards.
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <type_traits>
#include <vector>

#include "ops/cuda/kernels.h"

using namespace wcacl;

namespace {

char** fields;
std::map<std::string, std::vector<char>> buffers;

// Becomes the next field, as whichever type it initialises.
struct Next {
  template <class T>
  operator T*() const {
    const std::string path = *fields++;
    if (path == "null") return nullptr;
    auto& bytes = buffers[path] = std::vector<char>(std::filesystem::file_size(path));
    std::ifstream(path, std::ios::binary).read(bytes.data(), bytes.size());
    return reinterpret_cast<T*>(bytes.data());
  }

  template <class T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  operator T() const {
    return T(std::stod(*fields++));
  }
} const _;

}  // namespace

int main(int, char** words) {
  const std::string kernel = words[1];
  fields = words + 2;
  const DType dtype = _;
  if (kernel == "optimizer_step") {
    cuda::optimizer_step({}, dtype, {_, _, _, _, _, _, _, _, _, _, _, _, _, _, _, _});
  } else if (kernel == "reptile") {
    cuda::reptile({}, dtype, {_, _, _, _, _, _});
  } else if (kernel == "blend_logits") {
    const Blend blend{_, _, _, _, _};
    void *logits = _, *out = _;
    cuda::blend_logits({}, dtype, blend, logits, out);
  } else if (kernel == "blend_spans") {
    const Blend blend{_, _, _, _, _};
    cuda::blend_spans({}, dtype, blend, {_, _, _, _, _, _, _});
  }
  for (const auto& [path, bytes] : buffers) {
    std::ofstream(path, std::ios::binary).write(bytes.data(), bytes.size());
  }
  return *fields != nullptr;  // fields were left over
}
