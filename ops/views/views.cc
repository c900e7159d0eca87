// Views run no kernel: each is another spec on the same storage.
#include <remat/ops/common.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace remat {
namespace internal {
namespace {

// Replaces a -1 by the size that makes the counts agree.
Dims resolve_sizes(const char* op, const Spec& spec, const Dims& wanted) {
  Dims sizes = wanted;
  int64_t* const inferred = std::find(sizes.begin(), sizes.end(), -1);
  if (inferred != sizes.end()) *inferred = 1;
  const bool valid = std::all_of(sizes.begin(), sizes.end(), [](int64_t size) { return size >= 0; });
  const int64_t known = valid ? contiguous_spec(sizes, spec.dtype).numel() : 0;
  const bool fits = inferred == sizes.end() ? known == spec.numel() : known > 0 && spec.numel() % known == 0;
  require(valid && fits, op, ": cannot give shape ", spec.sizes, " the shape ", wanted);
  if (inferred != sizes.end()) *inferred = spec.numel() / known;
  return sizes;
}

// Each run of dimensions that is contiguous in the source must map to a whole run of the new ones.
std::optional<Spec> reshaped_view(const Spec& spec, const Dims& sizes) {
  Spec result = contiguous_spec(sizes, spec.dtype);
  result.offset = spec.offset;
  if (spec.is_contiguous()) return result;
  size_t from = spec.rank();
  int64_t left_in_run = 1;
  int64_t stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (left_in_run == 1 && sizes[dim] > 1) {
      while (spec.sizes[from - 1] == 1) --from;
      stride = spec.strides[from - 1];
      while (from > 0 && (spec.sizes[from - 1] == 1 || spec.strides[from - 1] == stride * left_in_run)) {
        left_in_run *= spec.sizes[--from];
      }
    }
    if (left_in_run % sizes[dim] != 0) return std::nullopt;
    result.strides[dim] = stride;
    left_in_run /= sizes[dim];
    stride *= sizes[dim];
  }
  return result;
}

Tensor reshaping_view(const Tensor& source, const Spec& spec) {
  return make_view(source, spec, "reshape", [](const Backward& b) { return Tensors{b.grad.reshape(b.sizes(0))}; });
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor Tensor::view(const Dims& sizes) const {
  const std::optional<Spec> spec = reshaped_view(spec_of(*this), resolve_sizes("view", spec_of(*this), sizes));
  require(spec.has_value(), "view: shape ", this->sizes(), " with strides ", strides(), " cannot be viewed as ", sizes,
          "; use reshape");
  return reshaping_view(*this, *spec);
}

Tensor Tensor::reshape(const Dims& sizes) const {
  const std::optional<Spec> spec = reshaped_view(spec_of(*this), resolve_sizes("reshape", spec_of(*this), sizes));
  return spec ? reshaping_view(*this, *spec) : contiguous().view(sizes);
}

Tensor Tensor::flatten(int64_t start_dim, int64_t end_dim) const {
  const size_t first = wrap_dim("flatten", start_dim, sizes());
  const size_t last = wrap_dim("flatten", end_dim, sizes());
  require(first <= last, "flatten: start_dim ", start_dim, " comes after end_dim ", end_dim);
  if (dim() == 0) return reshape(1);
  Dims flat;
  for (size_t i = 0; i < sizes().size(); ++i) {
    if (i <= first || i > last) flat.push_back(1);
    flat[flat.size() - 1] *= sizes()[i];
  }
  return reshape(flat);
}

Tensor Tensor::permute(const Dims& dims) const {
  const Spec& from = spec_of(*this);
  require(dims.size() == from.rank(), "permute: ", dims, " is not an order of the dimensions of ", sizes());
  Spec spec = from;
  Dims inverse = filled(dims.size(), -1);
  for (size_t i = 0; i < dims.size(); ++i) {
    const size_t source = wrap_dim("permute", dims[i], sizes());
    require(inverse[source] < 0, "permute: ", dims, " repeats a dimension of ", sizes());
    inverse[source] = static_cast<int64_t>(i);
    spec.sizes[i] = from.sizes[source];
    spec.strides[i] = from.strides[source];
  }
  return make_view(*this, spec, "permute", [inverse](const Backward& b) { return Tensors{b.grad.permute(inverse)}; });
}

Tensor Tensor::transpose(int64_t dim0, int64_t dim1) const {
  Dims order = sizes();
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[wrap_dim("transpose", dim0, sizes())], order[wrap_dim("transpose", dim1, sizes())]);
  return permute(order);
}

Tensor Tensor::t() const {
  require(dim() <= 2, "t: needs at most 2 dimensions, got shape ", sizes());
  return transpose(0, -1);
}

Tensor Tensor::slice(int64_t dim, std::optional<int64_t> start, std::optional<int64_t> end, int64_t step) const {
  require(this->dim() > 0, "slice: cannot slice a scalar");
  require(step > 0, "slice: the step must be positive, got ", step);
  const size_t axis = wrap_dim("slice", dim, sizes());
  const int64_t size = sizes()[axis];
  const auto clamped = [&](int64_t index) { return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size); };
  const int64_t first = clamped(start.value_or(0));
  const int64_t last = std::max(first, clamped(end.value_or(size)));
  step = std::min(step, std::max<int64_t>(size, 1));
  Spec spec = spec_of(*this);
  spec.sizes[axis] = (last - first + step - 1) / step;
  if (spec.numel() > 0) spec.offset += first * spec.strides[axis];
  spec.strides[axis] *= step;
  const bool channels_last = is_contiguous(MemoryFormat::ChannelsLast) && !is_contiguous();
  return make_view(*this, spec, "slice", [=](const Backward& b) {
    const Spec layout = (channels_last ? channels_last_spec : contiguous_spec)(b.sizes(0), b.grad.dtype());
    const Tensor grad = gathered_to_add_to(b, 0, layout);
    grad.slice(dim, first, last, step).add_(b.grad);
    return Tensors{grad};
  });
}

Tensor Tensor::narrow(int64_t dim, int64_t start, int64_t length) const {
  const int64_t first = start < 0 ? start + size(dim) : start;
  require(first >= 0 && length >= 0 && length <= size(dim) - first, "narrow: ", length, " elements from ", start,
          " do not lie within dimension ", dim, " of ", sizes());
  return slice(dim, first, first + length);
}

std::vector<Tensor> Tensor::split_with_sizes(const std::vector<int64_t>& sizes, int64_t dim) const {
  const int64_t length = size(dim);
  Tensors parts;
  int64_t start = 0;
  for (const int64_t part : sizes) {
    if (part < 0 || part > length - start) break;
    parts.push_back(narrow(dim, std::exchange(start, start + part), part));
  }
  require(parts.size() == sizes.size() && start == length, "split: the sizes do not add up to dimension ", dim, " of ",
          this->sizes());
  return parts;
}

std::vector<Tensor> Tensor::split(int64_t split_size, int64_t dim) const {
  require(split_size > 0, "split: the size must be positive, got ", split_size);
  std::vector<int64_t> lengths(static_cast<size_t>(size(dim) / split_size), split_size);
  if (size(dim) % split_size != 0 || lengths.empty()) lengths.push_back(size(dim) % split_size);
  return split_with_sizes(lengths, dim);
}

std::vector<Tensor> Tensor::chunk(int64_t chunks, int64_t dim) const {
  require(chunks > 0, "chunk: the count must be positive, got ", chunks);
  return split(std::max<int64_t>(size(dim) - 1, 0) / chunks + 1, dim);
}

Tensor Tensor::select(int64_t dim, int64_t index) const {
  require(index >= -size(dim) && index < size(dim), "select: index ", index, " is out of range for dimension ", dim,
          " of ", sizes());
  return narrow(dim, index, 1).squeeze(dim);
}

Tensor Tensor::squeeze() const {
  Dims kept;
  std::copy_if(sizes().begin(), sizes().end(), std::back_inserter(kept), [](int64_t size) { return size != 1; });
  return view(kept);
}

Tensor Tensor::squeeze(int64_t dim) const {
  const size_t axis = wrap_dim("squeeze", dim, sizes());
  return view(sizes()[axis] == 1 ? without(sizes(), axis) : sizes());
}

Tensor Tensor::unsqueeze(int64_t dim) const {
  require(dim >= -this->dim() - 1 && dim <= this->dim(), "unsqueeze: dimension ", dim, " is out of range for shape ",
          sizes());
  return view(with_inserted(sizes(), static_cast<size_t>(dim < 0 ? dim + this->dim() + 1 : dim), 1));
}

Tensor Tensor::expand(const Dims& sizes) const {
  const Dims& old = this->sizes();
  Dims target = sizes;
  for (size_t i = 1; i <= std::min(old.size(), target.size()); ++i) {
    if (target[target.size() - i] == -1) target[target.size() - i] = old[old.size() - i];
  }
  require(broadcast_sizes(old, target) == target, "expand: cannot expand shape ", old, " to ", sizes);
  const Spec spec = broadcast_to(spec_of(*this), contiguous_spec(target, dtype()).sizes);
  return make_view(*this, spec, "expand", [](const Backward& b) { return Tensors{b.grad}; });
}

}  // namespace remat
