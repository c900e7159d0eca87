// A range of addresses that belongs to one managed storage, wherever its bytes are, and has no memory behind it.
//
// Some of PyTorch's C++ reads a tensor through a const pointer outside any op that remat sees, and may hold that
// pointer while blocks move. So on the CPU a closed storage points to its shadow. The first read there faults, the
// handler maps a copy of the bytes, and the read goes on. The copy is dropped at the next op, and comes back if it is
// read again.
//
// On any device, the shadow is also the address for code that only compares addresses.
#pragma once

#include <cstddef>
#include <cstdint>

namespace remat::internal {

class ManagedStorage;

// Unless it says otherwise, each call needs the state lock.
class Shadow {
 public:
  // Null if the process has no addresses left.
  static Shadow* take(ManagedStorage& owner);
  void give_back();
  // Its storage is escaped from now on, with its bytes at that address.
  void mirror(const std::byte* bytes);

  std::byte* address() const { return address_; }
  // Maps a copy that lasts until the storage is next opened, for a system call: those fail where a read would fault.
  // It needs the op lock.
  void fill_and_keep();
  void drop_copy() {
    if (has_copy_) unmap_copy();
  }
  // Drops all but those that are kept.
  static void drop_copies();

  // Puts the handler of faults in front of any other. It needs no lock.
  static void handle_faults();

 private:
  struct Registry;

  Shadow(std::byte* address, size_t reserved_bytes) : address_(address), reserved_bytes_(reserved_bytes) {}
  bool try_to_fill(bool may_recompute);
  void unmap_copy();
  // False if the fault is none of remat's.
  static bool serve(const std::byte* address);

  std::byte* address_;
  size_t reserved_bytes_;
  size_t bytes_ = 0;
  ManagedStorage* owner_ = nullptr;
  const std::byte* escaped_bytes_ = nullptr;
  bool has_copy_ = false;
  bool is_kept_ = false;
  uint64_t fills_ = 0;
};

}  // namespace remat::internal
