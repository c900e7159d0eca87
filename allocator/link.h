// The way between an arena and the host's memory, which is a second range of offsets. It has three *lanes*, which run
// beside the device's work, each doing one thing at a time: copies to the host, copies to the device, and work that the
// host's processor does on the host's bytes.
//
// Two rules order everything. A copy begins after all the device's work so far, and join() makes all later work wait
// for it. So a copy that starts after a join also follows the joined one, whichever lane each is in.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

namespace remat::internal {

enum class Lane : uint8_t { kToHost, kToDevice, kOnHost };

template <class Item>
struct PerLane : std::array<Item, 3> {
  Item& operator[](Lane lane) { return this->at(static_cast<size_t>(lane)); }
  const Item& operator[](Lane lane) const { return this->at(static_cast<size_t>(lane)); }
};
inline constexpr std::array kLanes{Lane::kToHost, Lane::kToDevice, Lane::kOnHost};

class Link {
 public:
  // Names a copy or a piece of work among those of its lane. Later ones have higher numbers, and 0 stands for none.
  using Ticket = uint64_t;
  using Tickets = PerLane<Ticket>;
  // Takes the address of the host's first byte. It runs on any thread, and must not throw or use the device.
  using Work = std::function<void(std::byte*)>;

  virtual ~Link() = default;

  // Each also waits for `after`; work waits for nothing else. If one throws, nothing has begun.
  virtual Ticket start_copy(Lane lane, size_t device_offset, size_t host_offset, size_t bytes, Tickets after) = 0;
  virtual Ticket start_work(Work work, size_t bytes, Tickets after) = 0;
  // It runs in destructors, so it leaves any failure for the device's next call to report.
  virtual void join(Lane lane, Ticket ticket) noexcept = 0;
  // Makes the calling thread wait, and returns the address of the host's first byte.
  virtual const std::byte* wait(Tickets tickets) = 0;
  // These two wait for all lanes first. The ranges may overlap.
  virtual void move_on_host(size_t to, size_t from, size_t bytes) = 0;
  // The host has this many bytes from now on, and those above go back to the system.
  virtual void set_capacity(size_t bytes) = 0;

  // What the lane takes for so many bytes, as measured so far.
  virtual double time_ns(Lane lane, size_t bytes) const = 0;
  // How long the device has waited in all joins so far, if the link can measure that.
  virtual std::optional<double> stalled_ns() { return std::nullopt; }
};

}  // namespace remat::internal
