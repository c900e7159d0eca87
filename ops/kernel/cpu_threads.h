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

}  // namespace remat::internal
