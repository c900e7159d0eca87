#pragma once

#include <cstddef>
#include <string>

namespace remat::internal {

// The memory behind an arena on a GPU.
class ArenaMemory {
 public:
  // A budget is rounded up to this on the card. Smaller pages would take longer to map.
  static constexpr size_t kPageBytes = size_t{16} << 20U;

  ArenaMemory() = default;
  ArenaMemory(const ArenaMemory&) = delete;
  ArenaMemory& operator=(const ArenaMemory&) = delete;
  virtual ~ArenaMemory() = default;

  virtual std::byte* base() const = 0;
  virtual size_t committed_bytes() const = 0;
  // The most that this could come to hold, when the card has so much free.
  virtual size_t obtainable_bytes(size_t free_bytes) const = 0;
  // These two ask the current GPU what it has free. The second throws if that is too little.
  size_t default_capacity() const;
  void require_room_for(size_t budget, const std::string& card) const;
  virtual void set_capacity(size_t /*bytes*/) {}

  // Whether committing up to `end` would change base(). No work that uses the arena may then be in flight.
  virtual bool must_move_to_reach(size_t /*end*/) const { return false; }
  // Throws OutOfMemory if the card has too little free.
  virtual void commit(size_t offset, size_t bytes) = 0;
  // No work that uses the range may be in flight.
  virtual void decommit(size_t offset, size_t bytes) = 0;
};

}  // namespace remat::internal
