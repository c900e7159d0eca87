// How an op is cut into parts.
//
// An *axis* is a direction in which the op's work is independent, such as the rows of a product. It runs along at most
// one dimension of each operand and result. A *split* ranks some axes, and a part takes a run of `step` positions on
// the last of them and one position on each of the others:
//
//     log_softmax of [2, 5, 9] along its last dimension, with the axes 0 and 1 and a step of 2
//
//     part     0            1            2            3
//     takes    [0, 0:2]     [0, 2:5]     [1, 0:2]     [1, 2:5]
//
// What is left over joins the last run, since libraries have other kernels for very few rows.
#pragma once

#include <remat/runtime/parts/view.h>

#include <optional>
#include <span>
#include <vector>

namespace remat::internal {

struct Split {
  static constexpr int64_t kNoDim = -1;

  struct Tensor {
    View view;
    size_t item_bytes = 0;
    bool is_deferred = false;  // an operand that has to be computed for each part
    bool is_packed = false;    // the op gets a copy of its part that has no gaps

    size_t bytes() const { return static_cast<size_t>(view.count()) * item_bytes; }
  };
  // A dimension's size is a multiple of the extent, as when several heads share their keys.
  struct Axis {
    int64_t extent;
    Extents dims;  // by tensor
  };

  // Makes an axis for each label below `count`, as in an einsum: dimensions with one label run along one axis. There
  // are labels for each of the tensors, and kNoDim is none. False if one is out of range.
  bool set_axes(std::span<const Extents> labels, size_t count);
  size_t part_count() const;
  View part_of(size_t tensor, size_t part) const;
  // The part's place among all the positions on the axes, in order.
  Range rows_of(size_t part) const;
  bool splits(size_t tensor) const;
  // The most that one part of a result or of a deferred operand takes.
  size_t part_bytes() const;
  // Whether the parts of that tensor lie so mingled that each needs most of its storage, as columns do.
  bool sweeps(size_t tensor) const;
  // Makes one axis of two wherever every tensor runs through both as if they were one. A fused op `keeps_rows`, since
  // the ops behind it may broadcast along them, or be cut between them.
  void join_axes(bool keeps_rows = false);

  std::vector<Tensor> tensors;  // the operands, then the results
  size_t operand_count = 0;
  std::optional<size_t> written;  // the operand that the op changes in place; the one result has its view
  std::vector<Axis> axes;
  int64_t step = 1;
};

struct SplitLimits {
  size_t usual_bytes;    // of a part
  size_t largest_bytes;  // if no smaller part will do
  size_t enough_parts;   // it makes no more, even if they are larger than usual
  int64_t least_step;    // for the kernel to be quick
  size_t alignment;      // of each part of a result, in bytes
  // Whether the results stay deferred. Each part of them must then be one range of its storage.
  bool is_deferred;
  bool sweeps;  // the deferred operands, which computes them once for each part
  bool wants_few_parts = sweeps;
};

// The splits that are worth trying, the best first. `whole` has all of the op's axes, in any order.
std::vector<Split> candidate_splits(const Split& whole, const SplitLimits& limits);
// Along one axis alone, whose parts lie mingled in the result as columns do, for a reader that wants so many positions.
std::optional<Split> split_across(const Split& whole, size_t axis, int64_t wanted, const SplitLimits& limits);

}  // namespace remat::internal
