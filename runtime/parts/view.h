// Which elements of a storage a tensor names. All counts are of elements.
#pragma once

#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include <cstdint>
#include <optional>

namespace remat::internal {

using Extents = absl::InlinedVector<int64_t, 5>;

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// It is not empty, and no stride is negative.
struct View {
  static View of(Range range) { return {{range.size()}, {1}, range.begin}; }

  // Along a stride of 0, only one counts.
  int64_t count() const;
  // From its first element to its last.
  Range span() const;
  bool is_dense() const { return count() == span().size() && !overlaps_itself(); }
  // It is better copied without its gaps, as columns are.
  bool is_sparse() const { return span().size() > 2 * count() && !overlaps_itself(); }
  // It may say so of a view that does not. A stride of 0 is no overlap.
  bool overlaps_itself() const;
  // The dimensions from the largest stride to the smallest.
  Extents order() const;

  View narrowed(size_t dim, Range range) const;
  View shifted(int64_t elements) const { return {sizes, strides, offset + elements}; }
  // The same sizes in the same order, from offset 0 and with no gaps.
  View packed() const { return packed_as(sizes); }
  View packed_as(const Extents& other_sizes) const;

  bool operator==(const View&) const = default;

  Extents sizes;
  Extents strides;
  int64_t offset = 0;
};

// Some of a view's elements: a range on each of its dimensions.
struct Box {
  Extents begins;
  View to;  // where they go, with the ranges' sizes
};
// Nothing unless `from` is such a box in `whole`, with its dimensions in any order. `to` has the sizes of `from`.
std::optional<Box> box_in(const View& whole, const View& from, const View& to);

// Cuts `from` into pieces that hold just those of its elements which lie in the range, and `to`, which has the same
// sizes, alike. `from` does not overlap itself.
void visit_pieces(const View& from, const View& to, Range range,
                  absl::FunctionRef<void(const View& from, const View& to)> visit);

}  // namespace remat::internal
