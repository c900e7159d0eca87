#include <remat/allocator/arena.h>
#include <remat/ops/axes.h>
#include <remat/ops/common.h>
#include <remat/ops/gpu_libraries.h>
#include <remat/ops/indexing/add_rows.h>
#include <remat/ops/indexing/kernels.h>
#include <remat/ops/indexing/pick.h>
#include <remat/ops/indexing/sort.h>

namespace remat {
namespace internal {
namespace {

RowsShape rows_shape(const Spec& source, size_t dim, int64_t picks) {
  int64_t outer = 1;
  int64_t inner = 1;
  bool is_inside = false;
  for (const int64_t other : memory_order(source)) {
    const auto axis = static_cast<size_t>(other);
    if (axis != dim) (is_inside ? inner : outer) *= source.sizes[axis];
    is_inside = is_inside || axis == dim;
  }
  return {outer, source.sizes[dim], picks, inner};
}

class TakeRows final : public Op {
 public:
  TakeRows(const char* name, const RowsShape& shape, const Spec& result)
      : name_(name), shape_(shape), result_(result) {}
  const char* name() const override { return name_; }
  Specs outputs(std::span<const Spec> /*inputs*/) const override { return {result_}; }

  std::optional<OpAxes> axes(std::span<const Spec> inputs, std::span<const Spec> outputs) const override {
    if (shape_.outer > 1) return std::nullopt;
    OpAxes axes = row_axes(inputs[1].numel(), inputs, outputs, {0});
    axes.checks_indices = true;
    return axes;
  }

  void run(const Launch& launch) const override {
    const auto size = static_cast<int64_t>(element_size(result_.dtype));
    const int64_t row_bytes = shape_.inner.value() * size;
    if (row_bytes % 16 == 0) return run_as<uint32_t, 4>(launch, row_bytes);
    row_bytes % 4 == 0 ? run_as<uint32_t, 1>(launch, row_bytes) : run_as<uint8_t, 1>(launch, row_bytes);
  }

 private:
  template <class Word, int N>
  void run_as(const Launch& launch, int64_t row_bytes) const {
    RowsShape in_words = shape_;
    in_words.picks = launch.inputs[1]->numel();
    in_words.inner = row_bytes / static_cast<int64_t>(sizeof(Word));
    for_each_index(launch, static_cast<int64_t>(launch.outputs[0]->bytes() / sizeof(Word) / N), N,
                   TakeRowsKernel<Word, N>{in_words, launch.inputs[0].as<Word>(), launch.inputs[1].as<int64_t>(),
                                           launch.outputs[0].as<Word>(), launch.backend.fault_report()});
  }

  const char* name_;
  RowsShape shape_;
  Spec result_;
};

// Gives the sorted indices, and where each one came from.
class SortIndices final : public Op {
 public:
  SortIndices(int64_t length, int64_t skipped) : length_(length), skipped_(skipped) {}
  const char* name() const override { return "sort_indices"; }
  Specs outputs(std::span<const Spec> inputs) const override {
    return Specs(2, contiguous_spec(inputs[0].numel(), kInt64));
  }

  Preparation prepare(const Problem& problem) const override {
    size_t bytes = 2 * align_up(problem.outputs[0].bytes());
    if (problem.on_cuda)
      bytes += gpu_libraries(problem.context).sort_workspace_bytes(problem.inputs[0].numel(), bits());
    return {bytes};
  }

  void run(const Launch& launch) const override {
    const size_t array_bytes = align_up(launch.outputs[0]->bytes());
    auto* keys = reinterpret_cast<int64_t*>(launch.workspace);
    auto* positions = reinterpret_cast<int64_t*>(launch.workspace + array_bytes);
    const PairSort sort{
        keys,  positions, launch.outputs[0].as<int64_t>(), launch.outputs[1].as<int64_t>(), launch.inputs[0]->numel(),
        bits()};
    for_each_index(launch, sort.count, 1,
                   SortKeysKernel{launch.inputs[0].as<int64_t>(), length_, skipped_, keys, positions});
    if constexpr (kWithCuda) {
      if (launch.on_cuda) {
        return sort_on_cuda(sort, launch.backend, launch.workspace + 2 * array_bytes,
                            launch.preparation.workspace_bytes - 2 * array_bytes);
      }
    }
    std::sort(positions, positions + sort.count,
              [&](int64_t a, int64_t b) { return std::pair(keys[a], a) < std::pair(keys[b], b); });
    std::copy_n(positions, sort.count, sort.sorted_values);
    std::transform(positions, positions + sort.count, sort.sorted_keys,
                   [&](int64_t position) { return keys[position]; });
  }

 private:
  int bits() const { return static_cast<int>(std::bit_width(static_cast<uint64_t>(length_))); }

  int64_t length_;
  int64_t skipped_;
};

// In place. Its inputs are the target, the rows, and SortIndices' two outputs.
class AddRows final : public Op {
 public:
  AddRows(const char* name, const RowsShape& shape) : name_(name), shape_(shape), levels_(shape.picks.value()) {}
  const char* name() const override { return name_; }
  Specs outputs(std::span<const Spec> inputs) const override { return {inputs[0]}; }

  Preparation prepare(const Problem& problem) const override {
    const size_t total_bytes = is_floating_point(problem.inputs[0].dtype) ? sizeof(float) : sizeof(uint64_t);
    return {static_cast<size_t>(shape_.outer * levels_.item_count * shape_.inner.value()) * total_bytes};
  }

  void run(const Launch& launch) const override {
    const DType dtype = launch.inputs[1]->dtype;
    if (!is_floating_point(dtype)) return visit_any(dtype, [&](auto type) { run_as<decltype(type), 1>(launch); });
    visit_channel_packs(dtype, shape_.inner.value(),
                        [&](auto pack) { run_as<typename decltype(pack)::Element, decltype(pack)::kWidth>(launch); });
  }

 private:
  template <class T, int N>
  void run_as(const Launch& launch) const {
    const SortedRows<T, N> sorted{shape_,
                                  levels_,
                                  launch.inputs[1].as<T>(),
                                  launch.inputs[2].as<int64_t>(),
                                  launch.inputs[3].as<int64_t>(),
                                  reinterpret_cast<typename SortedRows<T, N>::Totals*>(launch.workspace)};
    const int64_t packs_per_pick = shape_.outer * shape_.inner.value() / N;
    for (int level = 1; level <= levels_.top; ++level) {
      RowsShape items = shape_;
      items.picks = levels_.size(level);
      for_each_index(launch, levels_.size(level) * packs_per_pick, SumLevels::kFanIn * N,
                     SumLevelKernel<T, N>{sorted, items, level});
    }
    for_each_index(launch, levels_.rows * packs_per_pick, N, AddRowsKernel<T, N>{sorted, launch.outputs[0].as<T>()});
  }

  const char* name_;
  RowsShape shape_;
  SumLevels levels_;
};

class GatherOffsets final : public Op {
 public:
  GatherOffsets(const Spec& source, size_t dim) : source_(source), dim_(dim) {}
  const char* name() const override { return "gather_offsets"; }
  Specs outputs(std::span<const Spec> inputs) const override { return {contiguous_spec(inputs[0].numel(), kInt64)}; }

  void run(const Launch& launch) const override {
    const Operand& index = launch.inputs[0];
    GatherOffsetsKernel kernel{static_cast<int>(source_.rank()),
                               static_cast<int>(dim_),
                               source_.sizes[dim_],
                               {},
                               {},
                               index.as<int64_t>(),
                               launch.outputs[0].as<int64_t>(),
                               launch.backend.fault_report()};
    std::copy(index->sizes.begin(), index->sizes.end(), kernel.sizes.items);
    std::copy(source_.strides.begin(), source_.strides.end(), kernel.strides.items);
    for_each_index(launch, index->numel(), 4, kernel);
  }

 private:
  Spec source_;
  size_t dim_;
};

// In place. Its inputs are the target, the source, and SortIndices' two outputs.
class Scatter final : public Op {
 public:
  const char* name() const override { return "scatter"; }
  Specs outputs(std::span<const Spec> inputs) const override { return {inputs[0]}; }

  void run(const Launch& launch) const override {
    const Operand& source = launch.inputs[1];
    visit_any(source->dtype, [&](auto type) {
      using T = decltype(type);
      for_each_index(launch, source->numel(), 1,
                     ScatterKernel<T>{source->numel(), source.as<T>(), launch.inputs[2].as<int64_t>(),
                                      launch.inputs[3].as<int64_t>(), launch.outputs[0].as<T>()});
    });
  }
};

void require_indices(const char* op, const Tensor& input, const Tensor& index) {
  require_same_device(op, {input, index});
  require(index.dtype() == kInt64, op, ": the indices must be int64, got ", index.dtype());
}

// Where in the contiguous input each element of gather's or scatter's index points.
Tensor offsets_for(const char* op, const Tensor& input, int64_t dim, const Tensor& index) {
  require_indices(op, input, index);
  const size_t axis = wrap_dim(op, dim, input.sizes());
  bool fits = index.dim() == input.dim();
  for (size_t other = 0; fits && other < input.sizes().size(); ++other)
    fits = other == axis || index.sizes()[other] <= input.sizes()[other];
  require(fits, op, ": an index of shape ", index.sizes(), " does not lie within ", input.sizes(),
          " apart from dimension ", dim);
  require(input.numel() > 0 || index.numel() == 0, op, ": dimension ", axis, " of ", input.sizes(), " is empty");
  if (input.dim() == 0) return offsets_for(op, input.unsqueeze(0), 0, index.unsqueeze(0));
  return execute(std::make_shared<GatherOffsets>(contiguous_spec(input.sizes(), input.dtype()), axis),
                 {index.contiguous()})[0];
}

Tensor scatter_into(const Tensor& input, int64_t dim, const Tensor& index, Tensor source, bool adds) {
  const char* name = adds ? "scatter_add" : "scatter";
  require_same_device(name, {input, source});
  require_same_dtype(name, input, {source});
  const Tensor offsets = offsets_for(name, input, dim, index);
  require(source.dim() == index.dim() && std::ranges::equal(index.sizes(), source.sizes(), std::less_equal()), name,
          ": an index of shape ", index.sizes(), " does not lie within a source of shape ", source.sizes());
  for (int64_t axis = 0; axis < index.dim(); ++axis) {
    if (index.size(axis) < source.size(axis)) source = source.narrow(axis, 0, index.size(axis));
  }
  Tensor result = copy_with_spec(input.detach(), contiguous_spec(input.sizes(), input.dtype()));
  if (index.numel() > 0) {
    const Results sorted = execute(std::make_shared<SortIndices>(input.numel(), -1), {offsets});
    std::shared_ptr<const Op> op = std::make_shared<Scatter>();
    if (adds) op = std::make_shared<AddRows>(name, RowsShape{1, input.numel(), index.numel(), 1});
    execute_in_place(op, {result, source.detach().contiguous(), sorted[0], sorted[1]}, result);
  }
  if (wants_gradient({input, source})) {
    attach_gradient(result, name, {input, source}, {index}, [=](const Backward& b) {
      return Tensors{!b.needs(0) ? Tensor()
                     : adds      ? b.grad
                                 : b.grad.scatter(dim, b.saved[0], 0),
                     b.needs(1) ? b.grad.gather(dim, b.saved[0]) : Tensor()};
    });
  }
  return result;
}

// The row `skipped` gets no gradient.
Tensor take_rows(const char* name, const Tensor& input, size_t dim, const Tensor& index, int64_t skipped = -1) {
  require(input.sizes()[dim] > 0 || index.numel() == 0, name, ": dimension ", dim, " of ", input.sizes(), " is empty");
  const Spec layout = dense_like(spec_of(input), input.dtype());
  Spec order = spec_of(input).is_broadcast() ? layout : spec_of(input);
  const RowsShape shape = rows_shape(order, dim, index.numel());
  order.sizes[dim] = index.numel();
  const Spec picked = dense_in_order(order.sizes, order.dtype, memory_order(order));
  const Tensor source = with_spec(input, layout);
  const Tensor indices = index.contiguous();
  Tensor result = execute(std::make_shared<TakeRows>(name, shape, picked), {source, indices})[0];
  if (wants_gradient({source})) {
    attach_gradient(result, name, {source}, {indices}, [=](const Backward& b) {
      const Results sorted = execute(std::make_shared<SortIndices>(shape.length, skipped), {b.saved[0]});
      const Tensor total = gathered_to_add_to(b, 0, layout);
      execute_in_place(std::make_shared<AddRows>("index_add", shape),
                       {total, with_spec(b.grad, picked), sorted[0], sorted[1]}, total);
      return Tensors{total};
    });
  }
  return result;
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor Tensor::index_select(int64_t dim, const Tensor& index) const {
  require_indices("index_select", *this, index);
  require(this->dim() > 0 && index.dim() <= 1,
          "index_select: needs a tensor with dimensions and a vector of indices, got ", sizes(), " and ",
          index.sizes());
  return take_rows("index_select", *this, wrap_dim("index_select", dim, sizes()), index);
}

Tensor Tensor::gather(int64_t dim, const Tensor& index) const {
  require_indices("gather", *this, index);
  const size_t axis = wrap_dim("gather", dim, sizes());
  if (is_floating_point() && numel() > 0 && axis + 1 == sizes().size() &&
      index.sizes() == with_inserted(without(sizes(), axis), axis, 1))
    return pick_from_rows(*this, index);
  const Tensor offsets = offsets_for("gather", *this, dim, index);
  return take_rows("gather", flatten(), 0, offsets).view(index.sizes());
}

Tensor Tensor::scatter(int64_t dim, const Tensor& index, const Tensor& src) const {
  return scatter_into(*this, dim, index, src, false);
}

Tensor Tensor::scatter(int64_t dim, const Tensor& index, const Scalar& value) const {
  return scatter(dim, index, full(index.sizes(), value, {.dtype = dtype(), .device = device()}));
}

Tensor Tensor::scatter_add(int64_t dim, const Tensor& index, const Tensor& src) const {
  return scatter_into(*this, dim, index, src, true);
}

Tensor embedding(const Tensor& weight, const Tensor& indices, int64_t padding_idx) {
  require_indices("embedding", weight, indices);
  require(weight.dim() == 2, "embedding: the weight must be [rows, width], got ", weight.sizes());
  require(padding_idx >= -1 && padding_idx < weight.size(0), "embedding: padding_idx ", padding_idx,
          " is no row of a weight of shape ", weight.sizes());
  return take_rows("embedding", weight.contiguous(), 0, indices, padding_idx)
      .reshape(with_inserted(indices.sizes(), indices.sizes().size(), weight.size(1)));
}

}  // namespace remat
