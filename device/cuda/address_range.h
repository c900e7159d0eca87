#pragma once

#include <remat/device/page_table.h>

#include <cstddef>

namespace remat::internal {

// Addresses for as much memory as a card has, backed page by page. An arena can so grow and shrink in place, and
// `cuda` and `cuda+remat` can share a card without either claiming it in advance.
class AddressRange {
 public:
  // A budget is rounded up to this on the card. Smaller pages would take longer to map.
  static constexpr size_t kPageBytes = size_t{16} << 20U;

  AddressRange(int device_index, size_t bytes);
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;
  ~AddressRange();

  // Throws OutOfMemory if the card has too little free.
  void commit(size_t offset, size_t bytes);
  // No work that uses the range may be in flight.
  void decommit(size_t offset, size_t bytes);

  std::byte* base() const { return base_; }
  size_t committed_bytes() const { return pages_.committed_bytes(); }

 private:
  void map_page(size_t offset, size_t requested_bytes);

  int device_index_;
  PageTable pages_;
  std::byte* base_ = nullptr;
};

}  // namespace remat::internal
