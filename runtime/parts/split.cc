#include <remat/runtime/parts/split.h>

#include <algorithm>
#include <bit>
#include <ranges>

namespace remat::internal {
namespace {

// Each must be checked, at about the cost of the op.
constexpr size_t kMostCandidates = 8;

int64_t stride_along(const Split& split, const Split::Axis& axis, size_t tensor) {
  return axis.dims[tensor] == Split::kNoDim ? 0 : split.tensors[tensor].view.strides[axis.dims[tensor]];
}

bool continues(const Split& split, const Split::Axis& outer, const Split::Axis& inner) {
  for (size_t tensor = 0; tensor < split.tensors.size(); ++tensor) {
    if ((outer.dims[tensor] == Split::kNoDim) != (inner.dims[tensor] == Split::kNoDim)) return false;
    if (stride_along(split, outer, tensor) != stride_along(split, inner, tensor) * inner.extent) return false;
  }
  return true;
}

// The tensor whose storage the parts should go through in order.
size_t guide_of(const Split& whole, bool is_deferred) {
  const auto rank = [&](size_t tensor) {
    const bool counts = is_deferred ? tensor >= whole.operand_count : whole.tensors[tensor].is_deferred;
    return std::pair(counts, whole.tensors[tensor].bytes());
  };
  return std::ranges::max(std::views::iota(size_t{0}, whole.tensors.size()), {}, rank);
}

// Whether the parts follow each other through the storage.
bool is_in_order(const Split& split, size_t tensor) {
  View inside = split.tensors[tensor].view;
  for (const Split::Axis& axis : split.axes) {
    if (axis.dims[tensor] == Split::kNoDim) return false;
    inside = inside.narrowed(axis.dims[tensor], {0, 1});
    if (inside.span().size() > stride_along(split, axis, tensor)) return false;
  }
  return true;
}

// A result with one element for each position is not written in vectors, so it may begin anywhere.
bool is_aligned(const Split& split, size_t tensor, size_t alignment) {
  const Split::Tensor& result = split.tensors[tensor];
  if (split.part_count() == 1 || result.view.count() <= split.rows_of(split.part_count() - 1).end) return true;
  return std::ranges::all_of(split.axes, [&](const Split::Axis& axis) {
    const int64_t stride = stride_along(split, axis, tensor) * (&axis == &split.axes.back() ? split.step : 1);
    return static_cast<size_t>(stride) * result.item_bytes % alignment == 0;
  });
}

// It also settles which operands are packed.
bool suits(Split& split, const SplitLimits& limits) {
  bool sweeps = false;
  for (size_t i = 0; i < split.operand_count; ++i) {
    Split::Tensor& operand = split.tensors[i];
    if (!operand.is_deferred || i == split.written) continue;
    operand.is_packed = split.part_of(i, 0).is_sparse();
    sweeps = sweeps || split.sweeps(i);
  }
  for (size_t i = split.operand_count; i < split.tensors.size(); ++i) {
    if ((limits.is_deferred && !is_in_order(split, i)) || !is_aligned(split, i, limits.alignment)) return false;
  }
  return sweeps == limits.sweeps && split.part_bytes() <= limits.largest_bytes;
}

// From the largest parts to the smallest. Steps are powers of two, so that the parts of neighbouring ops nest.
std::vector<Split> all_splits(const Split& whole, const SplitLimits& limits) {
  const size_t guide = guide_of(whole, limits.is_deferred);
  std::vector<Split::Axis> axes = whole.axes;
  std::erase_if(axes, [&](const Split::Axis& axis) { return stride_along(whole, axis, guide) == 0; });
  std::ranges::sort(axes, std::greater(), [&](const Split::Axis& axis) { return stride_along(whole, axis, guide); });

  std::vector<Split> splits;
  Split split = whole;
  split.axes.clear();
  if (suits(split, limits)) splits.push_back(split);
  for (const Split::Axis& axis : axes) {
    split.axes.push_back(axis);
    for (split.step = int64_t{1} << 40U; split.step > 0; split.step /= 2) {
      if (2 * split.step <= axis.extent && suits(split, limits)) splits.push_back(split);
    }
  }
  return splits;
}

}  // namespace

bool Split::set_axes(std::span<const Extents> labels, size_t count) {
  axes.assign(count, {INT64_MAX, Extents(tensors.size(), kNoDim)});
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    for (size_t dim = 0; dim < labels[tensor].size(); ++dim) {
      if (labels[tensor][dim] == kNoDim) continue;
      if (labels[tensor][dim] >= std::ssize(axes)) return false;
      Axis& axis = axes[labels[tensor][dim]];
      axis.dims[tensor] = static_cast<int64_t>(dim);
      axis.extent = std::min(axis.extent, tensors[tensor].view.sizes[dim]);
    }
  }
  for (Axis& axis : axes) axis.extent = axis.extent == INT64_MAX ? 1 : axis.extent;
  return true;
}

size_t Split::part_count() const {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= &axis == &axes.back() ? axis.extent / step : axis.extent;
  return static_cast<size_t>(count);
}

Range Split::rows_of(size_t part) const {
  if (axes.empty()) return {0, 1};
  const int64_t extent = axes.back().extent;
  const int64_t runs = extent / step;
  const int64_t before = static_cast<int64_t>(part) / runs * extent;
  const int64_t run = static_cast<int64_t>(part) % runs;
  return {before + run * step, before + (run + 1 == runs ? extent : (run + 1) * step)};
}

View Split::part_of(size_t tensor, size_t part) const {
  View view = tensors[tensor].view;
  const Range rows = rows_of(part);
  int64_t position = rows.begin;
  for (const Axis& axis : std::views::reverse(axes)) {
    const int64_t first = position % axis.extent;
    position /= axis.extent;
    const int64_t dim = axis.dims[tensor];
    if (dim == kNoDim) continue;
    const int64_t each = view.sizes[dim] / axis.extent;
    view = view.narrowed(dim, {first * each, (first + (&axis == &axes.back() ? rows.size() : 1)) * each});
  }
  return view;
}

bool Split::splits(size_t tensor) const {
  return std::ranges::any_of(axes, [&](const Axis& axis) { return axis.dims[tensor] != kNoDim; });
}

size_t Split::part_bytes() const {
  size_t most = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (i < operand_count && !tensors[i].is_deferred) continue;
    const View part = part_of(i, part_count() - 1);
    const bool has_gaps = i < operand_count ? !tensors[i].is_packed : written && !tensors[*written].is_packed;
    most = std::max(most, static_cast<size_t>(has_gaps ? part.span().size() : part.count()) * tensors[i].item_bytes);
  }
  return most;
}

bool Split::sweeps(size_t tensor) const {
  // However small the parts are, they cross the storage once for each position on an axis that has the smaller stride.
  const auto goes_back = [&](const Axis& outer, const Axis& inner) {
    const int64_t stride = stride_along(*this, outer, tensor);
    return stride > 0 && stride < stride_along(*this, inner, tensor);
  };
  if (std::ranges::adjacent_find(axes, goes_back) != axes.end()) return true;
  const auto all_parts = static_cast<double>(part_of(tensor, 0).span().size()) * static_cast<double>(part_count());
  return all_parts > 2 * static_cast<double>(tensors[tensor].view.span().size());
}

// The outer dimension keeps a size of 1, so that the op's arguments still name the right ones.
void Split::join_axes(bool keeps_rows) {
  for (size_t outer = 0; outer < axes.size();) {
    const auto inner = std::ranges::find_if(axes, [&](const Axis& axis) {
      const bool is_row = keeps_rows && stride_along(*this, axis, tensors.size() - 1) == 1;
      return &axis != &axes[outer] && !is_row && continues(*this, axes[outer], axis);
    });
    if (inner == axes.end()) {
      ++outer;
      continue;
    }
    inner->extent *= axes[outer].extent;
    for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      if (inner->dims[tensor] == kNoDim) continue;
      View& view = tensors[tensor].view;
      view.sizes[inner->dims[tensor]] = inner->extent;
      view.sizes[axes[outer].dims[tensor]] = 1;
    }
    axes.erase(axes.begin() + static_cast<ptrdiff_t>(outer));
    outer = 0;
  }
}

// Larger parts are likelier to get the whole op's kernel, so the list goes up from the usual size. Where each
// part costs a pass over a whole operand, it goes down from the largest.
std::vector<Split> candidate_splits(const Split& whole, const SplitLimits& limits) {
  std::vector<Split> splits = all_splits(whole, limits);
  if (!limits.wants_few_parts && !splits.empty()) {
    const auto is_last = [&](const Split& split) {
      return split.part_bytes() <= limits.usual_bytes || split.part_count() >= limits.enough_parts ||
             (!split.axes.empty() && split.step == limits.least_step);
    };
    splits.erase(std::find_if(splits.begin(), splits.end() - 1, is_last) + 1, splits.end());
    std::ranges::reverse(splits);
  }
  splits.resize(std::min(splits.size(), kMostCandidates));
  return splits;
}

std::optional<Split> split_across(const Split& whole, size_t axis, int64_t wanted, const SplitLimits& limits) {
  Split split = whole;
  split.axes = {whole.axes[axis]};
  const size_t result = split.operand_count;
  const int64_t least = std::max<int64_t>(limits.least_step, 1);
  const int64_t most = std::max(least, std::min(wanted, split.axes[0].extent / 2));
  for (split.step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(most)));
       split.step >= least && 2 * split.step <= split.axes[0].extent; split.step /= 2) {
    if (split.part_of(result, 0).is_dense() || !is_aligned(split, result, limits.alignment)) break;
    for (size_t i = 0; i < result; ++i) {
      Split::Tensor& operand = split.tensors[i];
      const View part = split.part_of(i, 0);
      operand.is_packed = i == split.written || (operand.is_deferred && !part.is_dense() && !part.overlaps_itself());
    }
    if (split.part_bytes() <= limits.largest_bytes) return split;
  }
  return std::nullopt;
}

}  // namespace remat::internal
