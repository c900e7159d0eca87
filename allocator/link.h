// The way between an arena and the host's memory, which is a second range of offsets. Copies run beside the device's
// work, one at a time in each direction.
//
// Two rules order everything. A copy begins after all the device's work so far, and join() makes all later work wait
// for it. So a copy that starts after a join also follows the joined one, whichever way each goes.
#pragma once

#include <absl/functional/function_ref.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace remat::internal {

enum class Direction : uint8_t { kToHost, kToDevice };

class Link {
 public:
  // Names a copy among those of its direction. Later ones have higher numbers.
  using Ticket = uint64_t;
  using Tickets = std::array<Ticket, 2>;  // by direction, with 0 for none

  virtual ~Link() = default;

  // If it throws, no copy has begun.
  virtual Ticket start(Direction direction, size_t device_offset, size_t host_offset, size_t bytes) = 0;
  // It runs in destructors, so it leaves any failure for the device's next call to report.
  virtual void join(Direction direction, Ticket ticket) noexcept = 0;
  // These two wait for all copies first. The ranges may overlap.
  virtual void move_on_host(size_t to, size_t from, size_t bytes) = 0;
  // The host has this many bytes from now on, and those above go back to the system.
  virtual void set_capacity(size_t bytes) = 0;
  // Waits for these copies, which have been joined, and calls `work` with the address of the host's first byte. It may
  // use `bytes` bytes that no other copy touches. The device and the other copies go on meanwhile.
  virtual void work_on_host(Tickets after, size_t bytes, absl::FunctionRef<void(std::byte*)> work) = 0;

  // As measured so far.
  virtual double copy_ns(Direction direction, size_t bytes) const = 0;
  virtual double work_ns(size_t bytes) const = 0;
};

}  // namespace remat::internal
