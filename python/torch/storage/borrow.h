// Gives code that remat cannot see a storage's bytes for a while. They are resident and stay in place until the borrow
// ends, and can then move and leave again. So a pointer that was taken meanwhile ends with it.
#pragma once

#include <remat/python/torch/storage/managed_storage.h>

#include <span>

namespace remat::internal {

// It may outlive the op lock, but each call needs that lock, and it must be ended before it is destroyed.
class Borrow {
 public:
  struct Item {
    c10::StorageImpl* storage;
    bool is_written;
  };

  // The storages may be of any kind and on any device.
  void add(std::span<const Item> items);
  void end();
  // Whether this thread's code has it by this borrow. It does not need the op lock.
  bool has(const c10::StorageImpl& storage) const;
  // Those that are still alive and managed.
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> managed_storages() const;

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // a temporary is freed when the borrower is done with it
    std::optional<uint64_t> value_id;                   // if it is managed
    bool is_written;
  };
  static ManagedStorage* still_lent(const Entry& entry, c10::StorageImpl* storage);
  void add_on(DeviceArena& arena, std::span<const Item> items);

  absl::InlinedVector<Entry, 4> entries_;
};

// A borrow for as long as this exists, during which the thread's calls of data_ptr() and the like on those storages
// expose nothing. It takes the op lock itself.
class BorrowScope {
 public:
  explicit BorrowScope(std::span<const Borrow::Item> items);
  BorrowScope(const BorrowScope&) = delete;
  BorrowScope& operator=(const BorrowScope&) = delete;
  ~BorrowScope();

  // Whether one of this thread's has it.
  static bool any_has(const c10::StorageImpl& storage);
  Borrow& borrow() { return borrow_; }

 private:
  Borrow borrow_;
  BorrowScope* outer_;
};

}  // namespace remat::internal
