#include <remat/device/marks.h>

#include <remat/base/check.h>
#include <remat/device/backend.h>

#include <atomic>
#include <cstdlib>
#include <string_view>

namespace remat::internal {
namespace {

std::atomic<bool>& marks_switch() {
  static std::atomic<bool> on = [] {
    const char* setting = std::getenv("REMAT_NVTX");
    return kWithCuda && setting != nullptr && std::string_view(setting) == "1";
  }();
  return on;
}

}  // namespace

bool marks_are_on() { return marks_switch().load(std::memory_order_relaxed); }

void turn_marks(bool on) {
  require(kWithCuda || !on, "set_nvtx: this build of remat has no CUDA support, and so no NVTX");
  marks_switch() = on;
}

Mark::Mark(const std::string& text, bool is_recomputation) {
  if constexpr (kWithCuda) push_nvtx_range(text, is_recomputation);
}

Mark::~Mark() {
  if constexpr (kWithCuda) pop_nvtx_range();
}

}  // namespace remat::internal
