// Starts copies ahead of need, so that they run beside the kernels.
//
// A fetch that starts early takes room from values that could have stayed, and one that starts late stalls the device.
// So it follows the *forestall* rule (Kimbrel and others, 1996): fetch the next absent value only if the link would
// otherwise be late with some absent value, however far ahead. A slow link is then never idle, and a fast one copies no
// more than it must.
//
// The values that will leave next are sent early, so that they can leave with no wait.
#pragma once

#include <remat/runtime/engine/evictor.h>
#include <remat/runtime/engine/placer.h>

namespace remat::internal {

class Prefetcher {
 public:
  Prefetcher(Residency& residency, Evictor& evictor, Placer& placer, Advisor* const& advisor)
      : residency_(residency), evictor_(evictor), placer_(placer), advisor_(advisor) {}

  // Call just before an op that takes so long. It may evict and move, but never fails for want of memory.
  void look_ahead(double op_ns);

 private:
  void fetch_ahead(double op_ns, size_t coming_bytes);
  std::optional<UseOrder::Item> next_fetch(double margin_ns);
  void send_ahead(size_t coming_bytes);

  Residency& residency_;
  Evictor& evictor_;
  Placer& placer_;
  Advisor* const& advisor_;
  // While the absent values are the same, none needs to start before this time.
  uint64_t version_ = 0;
  double first_start_ns_ = 0;
};

}  // namespace remat::internal
