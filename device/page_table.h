#pragma once

#include <remat/allocator/arena.h>

#include <algorithm>
#include <cstddef>
#include <vector>

namespace remat::internal {

// Which pages of a reserved address range have memory behind them.
class PageTable {
 public:
  PageTable(size_t reserved_bytes, size_t page_bytes)
      : page_bytes_(page_bytes), committed_(align_up(reserved_bytes, page_bytes) / page_bytes) {}

  // Calls map(offset) for each missing page that the range touches.
  template <class Map>
  void commit(size_t offset, size_t bytes, Map map) {
    const auto end = committed_.begin() + static_cast<ptrdiff_t>(align_up(offset + bytes, page_bytes_) / page_bytes_);
    auto page = committed_.begin() + static_cast<ptrdiff_t>(offset / page_bytes_);
    while ((page = std::find(page, end, 0)) != end) {
      map(static_cast<size_t>(page - committed_.begin()) * page_bytes_);
      *page = 1;
      ++committed_pages_;
    }
  }

  // Calls unmap(offset) for each committed page that lies wholly in the range.
  template <class Unmap>
  void decommit(size_t offset, size_t bytes, Unmap unmap) {
    const size_t end = (offset + std::min(bytes, reserved_bytes() - offset)) / page_bytes_;
    for (size_t page = align_up(offset, page_bytes_) / page_bytes_; page < end; ++page) {
      if (committed_[page] == 0) continue;
      unmap(page * page_bytes_);
      committed_[page] = 0;
      --committed_pages_;
    }
  }

  bool is_committed(size_t offset) const { return committed_[offset / page_bytes_] != 0; }
  size_t page_bytes() const { return page_bytes_; }
  size_t reserved_bytes() const { return committed_.size() * page_bytes_; }
  size_t committed_bytes() const { return committed_pages_ * page_bytes_; }

 private:
  size_t page_bytes_;
  std::vector<char> committed_;
  size_t committed_pages_ = 0;
};

}  // namespace remat::internal
