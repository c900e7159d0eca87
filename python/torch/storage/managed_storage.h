// Ties one of PyTorch's storages to a value of the engine's.
//
// While a kernel runs on it, the storage is *open*: it points to the value's block. At all other times it is *closed*,
// and whoever wants its bytes sets off a trap:
//
//     a pointer to write through    PyTorch's copy-on-write hook. The storage is escaped from then on (exposure.h)
//     a const pointer, on the CPU   a page fault, which is served with a copy (shadow.h)
//
// A const pointer on a GPU sets off nothing. It is the block's address, or an invalid one if the value is absent or has
// a pending write.
#pragma once

#include <remat/python/torch/ops/origins.h>
#include <remat/python/torch/storage/shadow.h>
#include <remat/runtime/account/shaped.h>
#include <remat/runtime/engine/value.h>

#include <c10/core/TensorImpl.h>
#include <c10/util/DimVector.h>

#include <atomic>

namespace remat::internal {

class DeviceArena;

// As in "float32[1, 100]".
std::string shape_text(c10::ScalarType dtype, c10::IntArrayRef sizes);

// It stands in the storage as its allocator, which both resizing and copy-on-write call. Each call needs the op lock.
class ManagedStorage final : public c10::Allocator, public Shaped {
 public:
  // Whether adopt() can take it: PyTorch's own kind of storage, with no trap in it.
  static bool can_adopt(const c10::StorageImpl& storage);
  // The storage gives up its pointer without freeing it. Messages show the tensor's shape, if there is one.
  static ManagedStorage& adopt(DeviceArena& arena, Value* value, c10::StorageImpl& storage,
                               const c10::TensorImpl* tensor);
  // Null for any other storage. Without the op lock, only null can be relied on.
  static ManagedStorage* of(c10::StorageImpl* storage) {
    // Another storage's allocator may be gone. That of a ZeroTensor lay on the stack of the op that made it.
    if (&typeid(*storage) != &kTrackedType) return nullptr;
    c10::Allocator* allocator = storage->allocator();
    const bool is_ours = allocator != nullptr && &typeid(*allocator) == &typeid(ManagedStorage);
    return is_ours ? static_cast<ManagedStorage*>(allocator) : nullptr;
  }
  // An aligned address with nothing behind it. With null, PyTorch would refuse before it sprang the trap.
  static std::byte* nowhere();

  DeviceArena& arena() const { return *arena_; }
  Value* value() const { return value_; }
  // The same, but it first computes a deferred one, which another then replaces. No term reads one that is for writing.
  Value* computed_value(bool for_writing);
  // Whether it is deferred, and no term. It needs no lock, though the answer may then be out of date.
  bool is_in_parts() const { return is_in_parts_.load(std::memory_order_relaxed); }
  size_t nbytes() const { return storage_->nbytes(); }
  // Releases the value that it had.
  void hold(Value* next);
  // The value has moved, or with null, has left.
  void follow(std::byte* address);
  // An op has written it, or will, without opening it.
  void note_late_write();
  // Made when first needed. Null if the process has no addresses left.
  Shadow* shadow();

  // These nest.
  void open(std::byte* address);
  // If the storage was replaced it ceases to be managed, this must not be used again, and the result is false.
  bool close();
  bool is_open() const { return opened_ > 0; }
  // Whether a kernel has given the open storage other memory, as resize_ does.
  bool was_replaced() const;

  // Opens it and anchors the resident value, for code that runs outside the engine's calls.
  void lend(bool for_writing);
  // It closes it.
  void take_back(bool for_writing);
  bool is_lent() const { return loans_ > 0; }
  bool is_lent_for_writing() const { return writing_loans_ > 0; }

  // PyTorch owns the block from now on, and this must not be used again. The value is resident and has no lineage.
  void mark_escaped();

  std::string shape() const override { return shape_text(dtype_, sizes_); }
  c10::DataPtr allocate(size_t bytes) override;
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}

  // Nothing has written it, so its bytes do not matter.
  bool is_blank = false;
  LoopMark loop_mark;

 private:
  class Tracked;
  static const std::type_info& kTrackedType;

  // Returns the one before.
  Value* set_value(Value* value);
  void set_trap(std::byte* address);
  void clear_trap();
  // Returns the value.
  Value* detach();

  DeviceArena* arena_ = nullptr;
  c10::StorageImpl* storage_ = nullptr;
  Value* value_ = nullptr;
  std::atomic<bool> is_in_parts_ = false;
  Shadow* shadow_ = nullptr;
  std::byte* open_at_ = nullptr;
  uint32_t opened_ = 0;
  uint32_t loans_ = 0;
  uint32_t writing_loans_ = 0;
  c10::ScalarType dtype_ = c10::kByte;
  c10::DimVector sizes_;
};

}  // namespace remat::internal
