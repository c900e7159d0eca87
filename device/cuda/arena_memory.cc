#include <remat/device/cuda/arena_memory.h>

#include <remat/allocator/arena.h>
#include <remat/base/bytes.h>
#include <remat/base/check.h>
#include <remat/device/cuda/status.h>

#include <algorithm>

namespace remat::internal {
namespace {

// Left free when no budget is set: the libraries load their kernels on first use.
constexpr size_t kMarginBytes = size_t{768} << 20U;

size_t free_on_card() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return align_down(free, ArenaMemory::kPageBytes);
}

}  // namespace

size_t ArenaMemory::default_capacity() const {
  const size_t obtainable = obtainable_bytes(free_on_card());
  return align_down(obtainable - std::min(kMarginBytes, obtainable / 2), kPageBytes);
}

void ArenaMemory::require_room_for(size_t budget, const std::string& card) const {
  const size_t obtainable = obtainable_bytes(free_on_card());
  require(budget <= obtainable, "the budget of ", format_bytes(budget), " is more than the ", format_bytes(obtainable),
          " free on ", card);
}

}  // namespace remat::internal
