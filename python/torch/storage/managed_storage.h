// A storage whose bytes are a value of the engine's.
//
// While an op runs on it, it is *open*: an ordinary storage. At all other times it is a trap. Whoever asks PyTorch for
// a pointer that can be written through gets the right bytes, and the storage is loose from then on.
#pragma once

#include <remat/runtime/account/shaped.h>
#include <remat/runtime/engine/value.h>

#include <c10/core/TensorImpl.h>
#include <c10/util/DimVector.h>

namespace remat::internal {

class DeviceArena;

// As in "float32[1, 100]".
std::string shape_text(c10::ScalarType dtype, c10::IntArrayRef sizes);

// Each call needs a Turn.
class ManagedStorage final : public c10::StorageImpl, public Shaped {
 public:
  // To take the place of that tensor's storage.
  ManagedStorage(DeviceArena& arena, Value* value, const c10::TensorImpl& tensor);
  ManagedStorage(const ManagedStorage&) = delete;
  ManagedStorage& operator=(const ManagedStorage&) = delete;
  ~ManagedStorage() override { ManagedStorage::release_resources(); }

  // Null for any other storage, and for one that has become loose. With no turn, only null can be relied on.
  static ManagedStorage* of(c10::StorageImpl* storage) {
    auto* managed = typeid(*storage) == typeid(ManagedStorage) ? static_cast<ManagedStorage*>(storage) : nullptr;
    return managed != nullptr && managed->value_ != nullptr ? managed : nullptr;
  }
  // An aligned address with nothing behind it. With null, PyTorch would refuse before it sprang the trap.
  static std::byte* nowhere();

  DeviceArena& arena() const { return arena_; }
  Value* value() const { return value_; }
  // Releases the value that it had.
  void hold(Value* next);
  // The value has moved, or with null, has left.
  void follow(std::byte* address);

  void open(std::byte* address);
  bool is_open() const { return is_open_; }
  // Whether a kernel has given it other memory since, as resize_ does. It then ceases to be managed when it is closed.
  bool was_replaced() const { return data_ptr().get_context() != nullptr; }
  void close();
  // PyTorch owns the block from now on. The value is resident and has no lineage.
  void let_loose();

  std::string shape() const override { return shape_text(dtype_, sizes_); }
  void release_resources() override;

  // Nothing has written it, so its bytes do not matter.
  bool is_blank = false;

 private:
  // Resizing calls a storage's allocator, and so does copy-on-write.
  struct Trap final : c10::Allocator {
    explicit Trap(ManagedStorage& owner) : storage(owner) {}
    c10::DataPtr allocate(size_t bytes) override;
    void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}

    ManagedStorage& storage;
  };

  void point_to(c10::DataPtr pointer);

  DeviceArena& arena_;
  Value* value_;
  Trap trap_{*this};
  bool is_open_ = false;
  c10::ScalarType dtype_;
  c10::DimVector sizes_;
};

}  // namespace remat::internal
