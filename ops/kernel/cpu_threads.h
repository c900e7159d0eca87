// Shares a loop among the CPU's threads. It is no template, so that a kernel's body compiles once and not twice: for
// one thread and for many.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>

namespace remat::internal {

// Less work than this, in elements, is not worth waking the CPU's other threads for.
inline constexpr int64_t kParallelWork = 1 << 15;

// Calls run(begin, end) for ranges that together cover the indices below `count`. They handle `work` elements in all.
void for_each_share(int64_t count, int64_t work, absl::FunctionRef<void(int64_t, int64_t)> run);

// The most threads that the calling thread's loops use.
int cpu_thread_limit();
// Lowers that from now on.
void limit_cpu_threads(int count);

// Sets that while it lives. That holds for a library's OpenMP loops too.
class CpuThreadsScope {
 public:
  explicit CpuThreadsScope(int count);
  CpuThreadsScope(const CpuThreadsScope&) = delete;
  CpuThreadsScope& operator=(const CpuThreadsScope&) = delete;
  ~CpuThreadsScope();

 private:
  int threads_before_;
};

// False if the program has changed how the CPU rounds, or has it flush subnormals, as linking with -ffast-math does.
bool cpu_follows_ieee();

}  // namespace remat::internal
