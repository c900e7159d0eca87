#include <remat/python/torch/parts/deferral.h>

#include <remat/base/hash.h>
#include <remat/python/torch/fusion/terms.h>
#include <remat/python/torch/ops/first_run.h>

namespace remat::internal {
namespace {

bool is_disjoint(Range a, Range b) { return a.end <= b.begin || b.end <= a.begin; }

uint64_t mix_argument(uint64_t hash, const c10::IValue& argument) {  // NOLINT(misc-no-recursion)
  hash = mix(hash, hash_text(argument.tagKind()));
  if (argument.isTensor()) return mix(hash, argument.toTensor().defined());
  if (!argument.isList()) return mix(hash, c10::IValue::hash(argument));
  for (const c10::IValue& item : argument.toListRef()) hash = mix_argument(hash, item);
  return hash;
}

// With equal strides, as unfold gives, the result's layout depends on the sizes, and a tiny part would not show it.
bool has_tied_strides(const View& view) {
  Extents strides;
  for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
    if (view.sizes[dim] > 1 && view.strides[dim] > 0) strides.push_back(view.strides[dim]);
  }
  std::ranges::sort(strides);
  return std::ranges::adjacent_find(strides) != strides.end();
}

// All that decides the op's kernel, but for its operands' values.
uint64_t signature_of(const AtenSplitOp& op, const AtenKernel& kernel) {
  uint64_t hash = mix(mix(0, reinterpret_cast<uintptr_t>(&kernel.schema())), std::hash<c10::Device>()(op.device));
  for (const c10::IValue& argument : kernel.arguments()) hash = mix_argument(hash, argument);
  for (const int32_t setting : op.switches.settings) hash = mix(hash, setting);
  for (const at::Float32Precision precision : op.switches.precisions) hash = mix(hash, precision);
  for (size_t i = 0; i < op.bindings.size(); ++i) {
    const Binding& binding = op.bindings[i];
    hash = mix(mix(mix(hash, kernel.operands[i].argument), binding.dtype.toScalarType()), binding.is_number);
    hash = mix(mix(hash, static_cast<size_t>(binding.offset) * binding.dtype.itemsize() % kAlignment),
               hash_text(op.own_bytes[i]));
    for (size_t dim = 0; dim < binding.sizes.size(); ++dim)
      hash = mix(mix(hash, binding.sizes[dim]), binding.strides[dim]);
  }
  return hash;
}

}  // namespace

ManagedStorage* storage_in(const DeviceArena& arena, const c10::TensorImpl& tensor) {
  ManagedStorage* managed = ManagedStorage::of(tensor.unsafe_storage().unsafeGetStorageImpl());
  return managed != nullptr && &managed->arena() == &arena ? managed : nullptr;
}

bool is_ordinary(const Kernel& kernel, const DeviceArena& arena) {
  constexpr c10::DispatchKeySet kLazyKeys(
      {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor});
  const auto is_lazy = [&](const Operand& operand) {
    return operand.tensor->key_set().has_any(kLazyKeys) || has_names(*operand.tensor);
  };
  return kernel.why_opaque == nullptr && kernel.custom == nullptr && this_thread().context == kOutsideOps &&
         arena.is_active() && arena.current_stream() == arena.main_stream() &&
         std::ranges::none_of(kernel.operands, is_lazy);
}

bool may_defer_now() { return origin_of_next_op().pass != Pass::kUpdate && !is_accumulating_gradient(); }

bool is_too_large(DeviceArena& arena, size_t bytes) { return arena.splitter().may_defer(bytes) && may_defer_now(); }

Deferral::Deferral(DeviceArena& arena, const PartsRule& rule, AtenKernel& kernel)
    : arena_(arena), rule_(rule), kernel_(kernel), op_(std::make_shared<AtenSplitOp>(kernel)) {
  current_origin() = origin_of_next_op();
  arena.end_checked_lineage_with_backward();
}

bool Deferral::can_keep(const c10::TensorImpl& operand, const DeviceArena& arena) {
  const c10::Storage& storage = operand.unsafe_storage();
  if (ManagedStorage::of(storage.unsafeGetStorageImpl()) != nullptr) return storage.device() == arena.device();
  return storage.device().is_cpu() && storage.nbytes() <= kLargestCopiedOperand &&
         (arena.device().is_cpu() || operand.dim() == 0);
}

Deferral::Outcome Deferral::try_to_split(Splitter::Way way) {
  const std::optional<AxisLabels> labels = rule_.labels(kernel_);
  if (!labels) return Outcome::kWhole;
  settle_terms(arena_, kernel_, 0);
  if (!describe_operands()) return Outcome::kWhole;
  if (!describe_axes(*labels)) return whole_unless_mistaken();
  if (op_->split.written && !may_defer_write()) return Outcome::kWhole;
  op_->signature = signature_of(*op_, kernel_);
  results_ = foresee_results(arena_, *op_, rule_, *labels);
  if (!results_) return whole_unless_mistaken();
  describe_results();
  if (op_->result_positions.empty()) return Outcome::kWhole;

  const Splitter::Outcome outcome = arena_.splitter().choose_split(
      *op_, input_values(), way, may_defer_now(), [&](const Split& split) { return gives_the_same_bits(split, way); });
  if (outcome != Splitter::Outcome::kSplit)
    return outcome == Splitter::Outcome::kWhole ? Outcome::kWhole : Outcome::kNoSplit;
  if (needs_copies_) return Outcome::kNeedsCopies;
  // A single part is not checked, so it must have the whole's very sizes, which joining the axes has changed.
  if (Split& split = op_->split; split.axes.empty() && std::ranges::none_of(split.tensors, &Split::Tensor::is_packed)) {
    for (size_t i = 0; i < split.tensors.size(); ++i) split.tensors[i].view = op_->unsplit.tensors[i].view;
  }
  if (way == Splitter::Way::kTrueShape) {
    op_->keeps_true_shape = true;
    op_->cost_ns *= static_cast<double>(op_->split.part_count());
    op_->workspace_bytes = op_->split.part_bytes() + op_->split.tensors.back().bytes();
  }
  make_results();
  return Outcome::kDone;
}

// cuBLAS cuts the long sum of a thin product into more pieces the fewer rows it has, so no smaller shape may agree.
bool Deferral::gives_the_same_bits(const Split& split, Splitter::Way way) const {
  if (way != Splitter::Way::kTrueShape) return parts_give_the_same_bits(arena_, *op_, split);
  return rule_.kind == PartsRule::Kind::kProduct && split.tensors.back().bytes() <= arena_.splitter().large_bytes() &&
         std::ranges::none_of(split.tensors, &Split::Tensor::is_packed);
}

std::vector<Value*> Deferral::input_values() const {
  std::vector<Value*> values;
  for (const ManagedStorage* storage : inputs_) values.push_back(storage->value());
  return values;
}

// A whole op checks its arguments only once it has its operands, and a lack of memory must not hide a mistake.
Deferral::Outcome Deferral::whole_unless_mistaken() const {
  const auto cannot_fit = [&](const ManagedStorage* input) {
    return input->is_in_parts() && input->nbytes() > arena_.engine().room();
  };
  const bool is_safe_on_zeros = rule_.kind != PartsRule::Kind::kConvolution &&
                                rule_.kind != PartsRule::Kind::kAttention &&
                                c10::isFloatingType(op_->bindings[0].dtype.toScalarType());
  if (is_safe_on_zeros && std::ranges::any_of(inputs_, cannot_fit)) raise_own_error(arena_, *op_);
  return Outcome::kWhole;
}

bool Deferral::describe_operands() {
  Split& split = op_->split;
  for (const Operand& operand : kernel_.operands) {
    const c10::TensorImpl& tensor = *operand.tensor;
    const c10::ScalarType dtype = tensor.dtype().toScalarType();
    if (tensor.numel() == 0 || c10::isComplexType(dtype) || c10::isFloat8Type(dtype) || c10::isQIntType(dtype))
      return false;
    if (has_tied_strides(view_of(tensor))) return false;
    if (writes(operand.access)) {
      if (split.written) return false;
      split.written = split.tensors.size();
      op_->overwrites = operand.access == Access::kOverwrite;
    }
    ManagedStorage* managed = storage_in(arena_, tensor);
    op_->inputs.push_back(managed != nullptr ? inputs_.size() : SplitOp::kNoInput);
    split.tensors.push_back({view_of(tensor), tensor.itemsize()});
    if (managed != nullptr) {
      if (inputs_.emplace_back(managed)->is_lent()) return false;
    } else if (can_keep(tensor, arena_)) {
      const c10::Storage& storage = tensor.unsafe_storage();
      op_->own_bytes[split.tensors.size() - 1].assign(static_cast<const char*>(storage.data()), storage.nbytes());
    } else {
      needs_copies_ = true;
      const size_t bytes = static_cast<size_t>(view_of(tensor).span().size()) * tensor.itemsize();
      if (tensor.device() != arena_.device() || bytes > arena_.engine().room() / 2) return false;
    }
  }
  split.operand_count = split.tensors.size();
  return op_->read(input_values());
}

// There is one for each label, until the results are known.
bool Deferral::describe_axes(const AxisLabels& labels) {
  Split& split = op_->split;
  if (!split.set_axes(labels.operands, labels.results[0].size())) return false;
  for (const Split::Axis& axis : split.axes) {
    const bool has_groups = rule_.kind == PartsRule::Kind::kAttention && &axis == &split.axes[1];
    for (size_t i = 0; i < split.operand_count; ++i) {
      const int64_t size = axis.dims[i] == Split::kNoDim ? axis.extent : split.tensors[i].view.sizes[axis.dims[i]];
      if (has_groups ? size % axis.extent != 0 : size != axis.extent) return false;
    }
  }
  return true;
}

// PyTorch refuses a write that overlaps itself or what it reads, and must be left to say so.
bool Deferral::may_defer_write() const {
  const Split& split = op_->split;
  const c10::TensorImpl& target = *kernel_.operands[*split.written].tensor;
  const View& view = split.tensors[*split.written].view;
  const ManagedStorage* managed = storage_in(arena_, target);
  if (managed == nullptr || !may_defer_now() || view.overlaps_itself() || view.count() != target.numel()) return false;
  for (size_t i = 0; i < split.operand_count; ++i) {
    const View& other = split.tensors[i].view;
    const bool is_harmless = rule_.kind == PartsRule::Kind::kElementwise &&
                             split.tensors[i].item_bytes == target.itemsize() &&
                             (other == view || is_disjoint(other.span(), view.span()));
    if (i != split.written && storage_in(arena_, *kernel_.operands[i].tensor) == managed && !is_harmless) return false;
  }
  const Value& value = *managed->value();
  const bool is_passing = arena_.labels()[value].kind >= MemoryKind::kActivations &&
                          (value.has_lineage || current_origin().pass == Pass::kBackward);
  return value.is_deferred || (op_->reads_deferred() && is_passing && is_too_large(arena_, value.bytes));
}

void Deferral::describe_results() {
  Split& split = op_->split;
  for (size_t position = 0; position < results_->size(); ++position) {
    const ForeseenResult& result = (*results_)[position];
    if (!result.is_split) continue;
    op_->result_positions.push_back(position);
    const View view = split.written ? split.tensors[*split.written].view : result.view;
    split.tensors.push_back({view, result.options->dtype().itemsize()});
    for (int64_t label = 0; label < std::ssize(split.axes); ++label) {
      const auto found = std::ranges::find(result.labels, label);
      split.axes[label].dims.push_back(found == result.labels.end() ? Split::kNoDim : found - result.labels.begin());
    }
  }
  std::erase_if(split.axes, [](const Split::Axis& axis) { return axis.extent == 1; });
  op_->unsplit = split;
  if (rule_.kind == PartsRule::Kind::kAttention || rule_.kind == PartsRule::Kind::kLookup) {
    op_->unsplit.axes.clear();  // They never go across.
  } else {
    op_->term = term_for_parts(arena_, kernel_, *op_);
    split.join_axes(op_->fuses());
  }
  op_->check = rule_.check;
  op_->minds_alignment = rule_.check == PartsRule::Check::kShape;
  op_->part_alignment = arena_.device().is_cuda() && op_->minds_alignment ? 16 : 1;
  op_->least_step = rule_.least_step(kernel_);
  // In a backward pass, the forward op has had the same indices.
  op_->checks_indices = rule_.checks_indices && current_origin().pass != Pass::kBackward;
  op_->cost_ns = modelled_ns(kernel_, arena_.backend().throughput());
}

void Deferral::make_results() {
  Engine& engine = arena_.engine();
  const Split& split = op_->split;
  for (ManagedStorage* storage : inputs_) {
    storage->loop_mark.note_use();
    // Whatever a blank one holds, it must hold the same each time that it is read.
    if (storage->is_blank) engine.end_lineage(storage->value());
  }
  ManagedStorage* target = split.written ? inputs_[op_->inputs[*split.written]] : nullptr;
  for (const Split::Tensor& result : std::span(split.tensors).subspan(split.operand_count))
    op_->result_bytes.push_back(target != nullptr ? target->nbytes() : result.bytes());
  op_->traced = kernel_.parts.by_input([&](size_t operand) { return op_->inputs[operand]; });
  op_->traced.count = std::max(op_->traced.count, 1U);
  const Values outputs = arena_.splitter().defer(op_, input_values());
  if (target != nullptr) {
    target->hold(outputs[0]);
    target->is_blank = false;
    target->note_late_write();
    kernel_.returned = {handle_of(*kernel_.operands[*split.written].tensor)};
    return;
  }
  kernel_.returned.assign(results_->size(), {});
  for (size_t i = 0; i < outputs.size(); ++i) {
    const ForeseenResult& foreseen = (*results_)[op_->result_positions[i]];
    const at::Tensor result = tensor_on(storage_at(nullptr, op_->result_bytes[i], arena_.device()),
                                        foreseen.options->dtype().toScalarType(), foreseen.view);
    ManagedStorage::adopt(arena_, outputs[i], *result.storage().unsafeGetStorageImpl(), result.unsafeGetTensorImpl())
        .loop_mark.stamp();
    kernel_.returned[op_->result_positions[i]] = result;
  }
  if (!op_->stays_deferred) arena_.splitter().compute(outputs);
}

void Deferral::defer_blank(const at::Tensor& layout) {
  const View view = view_of(*layout.unsafeGetTensorImpl());
  const auto results = std::make_shared<std::vector<ForeseenResult>>(1);
  results->back().options = layout.options();
  results->back().view = view;
  results->back().is_split = true;
  results_ = results;
  op_->is_blank = op_->stays_deferred = true;
  op_->result_positions = {0};
  op_->split.tensors = {{View::of({0, view.span().end}), layout.itemsize()}};
  make_results();
}

}  // namespace remat::internal
