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
    const double latency_ns = link.copy_ns(Direction::kToHost, 0);
    const double ns = std::max(link.copy_ns(Direction::kToHost, kBytes), link.copy_ns(Direction::kToDevice, kBytes));
    return {latency_ns, (ns - latency_ns) / kBytes};
  }

  double copy_ns(size_t bytes) const { return latency_ns + ns_per_byte * static_cast<double>(bytes); }
};

// It copies nothing, and only keeps time: for replays, and for judging plans.
class ModelledLink final : public Link {
 public:
  explicit ModelledLink(LinkSpeed speed) : speed_(speed) {}

  Ticket start(Direction /*direction*/, size_t /*device_offset*/, size_t /*host_offset*/, size_t /*bytes*/) override {
    return 0;
  }
  void join(Direction /*direction*/, Ticket /*ticket*/) noexcept override {}
  void move_on_host(size_t /*to*/, size_t /*from*/, size_t /*bytes*/) override {}
  void set_capacity(size_t /*bytes*/) override {}
  void work_on_host(Tickets /*after*/, size_t /*bytes*/, absl::FunctionRef<void(std::byte*)> /*work*/) override {}
  double copy_ns(Direction /*direction*/, size_t bytes) const override { return speed_.copy_ns(bytes); }
  double work_ns(size_t /*bytes*/) const override { return kInfinity; }

 private:
  LinkSpeed speed_;
};

}  // namespace remat::internal
