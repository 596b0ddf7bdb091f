// As much of CUDA as the kernels use, on the host. Blocks run one after another, and a block's threads are
// coroutines that each run to their next barrier.
#pragma once

#include <ucontext.h>

#include <cstddef>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __shared__ static

struct Dimensions {
  unsigned x;
};
inline Dimensions gridDim, blockDim, blockIdx, threadIdx;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };

namespace host {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 48 << 10, kStackBytes = 32 << 10;

struct Thread {
  ucontext_t context;
  bool done;
  alignas(16) char stack[kStackBytes];
};

inline Thread threads[kMaxThreads];
inline ucontext_t scheduler;
inline std::function<void()> kernel;
inline void* dynamic_shared;
inline cudaError_t last_error;

inline void run_thread() {
  kernel();
  threads[threadIdx.x].done = true;
}

inline void run_block(size_t shared_bytes) {
  std::vector<unsigned char> shared(shared_bytes, 0xFF);  // NaN until it is written
  dynamic_shared = shared.data();
  for (unsigned t = 0; t < blockDim.x; ++t) {
    Thread& thread = threads[t];
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, kStackBytes};
    thread.context.uc_link = &scheduler;
    thread.done = false;
    makecontext(&thread.context, run_thread, 0);
  }
  for (unsigned running = blockDim.x; running > 0;) {
    for (unsigned t = 0; t < blockDim.x; ++t) {
      // Every other block runs backwards, since either order alone would hide some missing barriers.
      threadIdx.x = blockIdx.x % 2 ? t : blockDim.x - 1 - t;
      Thread& thread = threads[threadIdx.x];
      if (thread.done) continue;
      swapcontext(&scheduler, &thread.context);
      running -= thread.done;
    }
  }
}

// Stands for kernel<<<blocks, block_threads, shared_bytes, stream>>>(...).
inline void launch(unsigned blocks, unsigned block_threads, size_t shared_bytes, cudaStream_t,
                   std::function<void()> call) {
  if (blocks == 0 || block_threads == 0 || block_threads > kMaxThreads || shared_bytes > kMaxSharedBytes) {
    last_error = cudaErrorInvalidConfiguration;
    return;
  }
  kernel = call, gridDim.x = blocks, blockDim.x = block_threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block(shared_bytes);
}

}  // namespace host

inline void __syncthreads() { swapcontext(&host::threads[threadIdx.x].context, &host::scheduler); }

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return host::last_error; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
