#pragma once

#include <remat/allocator/score.h>

#include <cstddef>

namespace remat::internal {

// The bytes behind an arena. The defaults stand for a device with no bytes at all.
class Memory {
 public:
  virtual ~Memory() = default;
  // The range is about to be written. May throw.
  virtual void commit(size_t /*offset*/, size_t /*bytes*/) {}
  // The ranges may overlap.
  virtual void copy(size_t /*to*/, size_t /*from*/, size_t /*bytes*/) {}
  // Nothing will read the range before it is written again. Must not throw.
  virtual void discard(size_t /*offset*/, size_t /*bytes*/) {}
  virtual void download(std::byte* /*host*/, size_t /*from*/, size_t /*bytes*/) {}
  virtual void upload(size_t /*to*/, const std::byte* /*host*/, size_t /*bytes*/) {}

  // Whether its driver can give it a host budget.
  virtual bool can_offload() const { return false; }

  virtual double copy_ns(size_t bytes) const { return move_cost_ns(bytes); }
  virtual double download_ns(size_t bytes) const { return download_cost_ns(bytes); }
  // The copies that a program may cause before its ops have earned any. On a GPU each costs as much as many small ops.
  virtual double free_copies_ns() const { return 1e6; }
};

}  // namespace remat::internal
