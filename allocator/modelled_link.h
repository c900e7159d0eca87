#pragma once

#include <remat/allocator/link.h>
#include <remat/allocator/score.h>

#include <algorithm>

namespace remat::internal {

// What a copy takes, in either direction.
struct LinkSpeed {
  double latency_ns = 0;
  double ns_per_byte = 0;

  // Of its slower direction.
  static LinkSpeed of(const Link& link) {
    constexpr size_t kBytes = size_t{1} << 30U;
    const double latency_ns = link.time_ns(Lane::kToHost, 0);
    const double ns = std::max(link.time_ns(Lane::kToHost, kBytes), link.time_ns(Lane::kToDevice, kBytes));
    return {latency_ns, (ns - latency_ns) / kBytes};
  }

  double copy_ns(size_t bytes) const { return latency_ns + ns_per_byte * static_cast<double>(bytes); }
};

// It copies nothing, and only keeps time: for replays, and for judging plans.
class ModelledLink : public Link {
 public:
  explicit ModelledLink(LinkSpeed speed) : speed_(speed) {}

  Ticket start_copy(Lane /*lane*/, size_t /*device_offset*/, size_t /*host_offset*/, size_t /*bytes*/,
                    Tickets /*after*/) override {
    return 0;
  }
  Ticket start_work(Work /*work*/, size_t /*bytes*/, Tickets /*after*/) override { return 0; }
  void join(Lane /*lane*/, Ticket /*ticket*/) noexcept override {}
  const std::byte* wait(Tickets /*tickets*/) override { return nullptr; }
  void move_on_host(size_t /*to*/, size_t /*from*/, size_t /*bytes*/) override {}
  void set_capacity(size_t /*bytes*/) override {}
  double time_ns(Lane lane, size_t bytes) const override {
    return lane == Lane::kOnHost ? kInfinity : speed_.copy_ns(bytes);
  }

 private:
  LinkSpeed speed_;
};

}  // namespace remat::internal
