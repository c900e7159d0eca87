// Which of a kernel's operands can be trusted, and so whether its results get lineage.
#include <remat/python/torch/ops/first_run.h>

#include <remat/python/torch/fusion/terms.h>
#include <remat/python/torch/ops/custom_op.h>
#include <remat/python/torch/ops/origins.h>

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

namespace remat::internal {
namespace {

constexpr uint32_t kNoBuffer = UINT32_MAX;
constexpr size_t kMostOperandsSearched = 16;

Access together(Access a, Access b) {
  if (a == b && a != Access::kOverwrite) return a;
  if (std::min(a, b) == Access::kShape) return std::max(a, b);
  return Access::kUpdate;
}

bool covers_its_storage(const c10::TensorImpl& tensor) {
  return tensor.is_non_overlapping_and_dense() &&
         static_cast<size_t>(tensor.numel()) * tensor.itemsize() == tensor.unsafe_storage().nbytes();
}

c10::TensorImpl& base_of(c10::TensorImpl& tensor) {
  const at::Tensor handle = handle_of(tensor);
  return handle.is_view() ? *handle._base().unsafeGetTensorImpl() : tensor;
}

bool is_trained(c10::TensorImpl& tensor) {
  return tensor.requires_grad() && base_of(tensor).requires_grad() && handle_of(base_of(tensor)).is_leaf();
}

// An object's type can be read without the GIL.
bool is_parameter(c10::TensorImpl& tensor) {
  PyObject* object = base_of(tensor).pyobj_slot()->load_pyobj();
  return object != nullptr && PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(ParameterClass)) != 0;
}

// Grad mode is also on for what has nothing to do with gradients, such as a deepcopy of a model.
bool may_serve_a_backward_pass(const Kernel& kernel) {
  const auto requires_grad = [](const Operand& operand) { return operand.tensor->requires_grad(); };
  return gradients_may_follow() &&
         (current_module() != kNoModule || std::ranges::any_of(kernel.operands, requires_grad));
}

}  // namespace

void FirstRun::gather_buffers() {
  absl::flat_hash_map<const c10::StorageImpl*, uint32_t> index;
  for (size_t i = 0; i < storages_.size(); ++i) {
    const Operand& operand = kernel_.operands[i];
    c10::StorageImpl* storage = storages_[i].unsafeGetStorageImpl();
    uint32_t& position = buffer_of_operand_.emplace_back(kNoBuffer);
    if (storage == nullptr) continue;
    if (storages_.size() > kMostOperandsSearched) {
      position = index.try_emplace(storage, buffers_.size()).first->second;
    } else {
      const auto is_same = [&](const Buffer& buffer) { return buffer.storage->is_alias_of(storages_[i]); };
      position = static_cast<uint32_t>(std::find_if(buffers_.begin(), buffers_.end(), is_same) - buffers_.begin());
    }
    const bool is_partial = operand.access == Access::kOverwrite && !covers_its_storage(*operand.tensor);
    const Access access = is_partial ? Access::kWrite : operand.access;
    if (position < buffers_.size()) {
      buffers_[position].access = together(buffers_[position].access, access);
      buffers_[position].is_out = buffers_[position].is_out && operand.is_out;
      continue;
    }
    ManagedStorage* managed = ManagedStorage::of(storage);
    buffers_.push_back({&storages_[i], operand.tensor, static_cast<uint32_t>(i), access, operand.is_out,
                        managed != nullptr && &managed->arena() == &arena_ ? managed : nullptr});
  }
  for (Buffer& buffer : buffers_) {
    if (buffer.managed == nullptr) continue;
    buffer.managed->loop_mark.note_use();
    buffer.had_lineage = buffer.managed->value()->has_lineage;
    if (!buffer.managed->is_blank) continue;
    if (buffer.access == Access::kWrite) buffer.access = Access::kOverwrite;
    // Whatever it holds, it must hold the same each time that it is read.
    if (buffer.access == Access::kRead) arena_.engine().end_lineage(buffer.managed->value());
  }
}

const char* why_no_lineage_now() {
  const Pass pass = current_origin().pass;
  if (pass == Pass::kUpdate) return "results of the optimizer's step";
  // A gradient is used once, and soon. A checkpoint's second forward pass has grad mode on.
  if (pass == Pass::kBackward && !c10::GradMode::is_enabled()) return "results of the backward pass";
  return LoopMark::is_in_loop() ? kFromLoops : nullptr;
}

const char* FirstRun::find_why_no_lineage() {
  if (const char* reason = why_no_lineage_now()) return reason;
  if (kernel_.device != arena_.device()) return "copies to another device";
  if (const CustomOp* outer = running_custom_op()) {
    cause_ = outer->cause;
    return kFromCustomOps;
  }
  if (!kernel_.repeats_its_bits) {
    cause_ = kernel_.cause;
    return kMayNotRepeat;
  }
  if (kernel_.uses_cudnn_convolution &&
      arena_.kernel_profiles().with_another_algorithm.contains(profile_->record->signature()))
    return kMayNotRepeat;
  for (size_t i = 0; i < storages_.size(); ++i) {
    if (buffer_of_operand_[i] == kNoBuffer && writes(kernel_.operands[i].access)) return kResized;
  }
  for (Buffer& buffer : buffers_) {
    if (const char* reason = why_untrusted(buffer)) return reason;
  }
  return nullptr;
}

const char* FirstRun::why_untrusted(Buffer& buffer) {
  if (buffer.access == Access::kStatistics) return nullptr;
  if (writes(buffer.access)) {
    const bool has_versions = buffer.managed != nullptr && buffer.managed->value()->has_lineage &&
                              !buffer.managed->is_lent() && !is_trained(*buffer.tensor);
    return has_versions ? nullptr : "results of ops that also write a lasting tensor";
  }
  constexpr const char* kUnwatched = "results computed from memory that remat cannot watch";
  if (buffer.managed != nullptr) return buffer.managed->is_lent_for_writing() ? kUnwatched : nullptr;
  const c10::Storage& storage = *buffer.storage;
  if (storage.data() == nullptr) return kUnwatched;
  if (storage.device() != arena_.device()) {
    const bool is_scalar =
        storage.device().is_cpu() && buffer.tensor->dim() == 0 && storage.nbytes() <= kLargestCopiedOperand;
    return is_scalar ? nullptr : "tensors copied from another device";
  }
  if (storage.device().is_cpu() && storage.nbytes() <= kLargestCopiedOperand) return nullptr;
  EscapedBlock* block = arena_.find_escaped(storage.data());
  // An input may require grad too. That is likely if its pointer is out, or NumPy has it, which forbids resizing.
  const bool is_weights = block != nullptr ? block->is_weights || is_parameter(*buffer.tensor)
                                           : arena_.is_weights(*storage.unsafeGetStorageImpl()) ||
                                                 (storage.resizable() && is_trained(*buffer.tensor));
  // A checksum keeps this lineage from giving a wrong value, but it can only raise an error. So it is taken only where
  // there is a use for it and an end to it: the backward pass.
  buffer.is_checked = is_weights && may_serve_a_backward_pass(kernel_) && Checksum::can_take(storage.data());
  if (buffer.is_checked) return nullptr;
  cause_ =
      "it was computed from tensors that are older than the budget, or whose raw pointer was taken. Set the "
      "budget first, or compute from a clone() of those";
  return kUnwatched;
}

void FirstRun::arrange_without_lineage() {
  for (const Buffer& buffer : buffers_) {
    const bool is_written = writes(buffer.access);
    updates_for_good_ = updates_for_good_ || (is_written && !buffer.is_out && buffer.access != Access::kOverwrite);
    if (buffer.storage->device() != arena_.device()) continue;
    Value* value = value_of(buffer);
    if (value != nullptr) is_written ? state_.push_back(value) : inputs_.push_back(value);
  }
}

void FirstRun::arrange_with_lineage(Rerun& rerun) {
  const auto is_update = [](const Buffer& buffer) {
    return buffer.access == Access::kWrite || buffer.access == Access::kUpdate;
  };
  const auto add_output = [&](Buffer& buffer) {
    buffer.source = Binding::Source::kOutput;
    buffer.index = written_.size();
    written_.push_back(buffer.managed);
  };
  for (Buffer& buffer : buffers_) {
    if (!is_update(buffer)) continue;
    const auto input = static_cast<uint32_t>(inputs_.size());
    if (written_.empty()) overwritten_input_ = static_cast<int>(input);
    if (!written_.empty())
      rerun.carried_over.push_back({input, static_cast<uint32_t>(written_.size()), buffer.storage->nbytes()});
    inputs_.push_back(buffer.managed->value());
    add_output(buffer);
  }
  for (Buffer& buffer : buffers_) {
    if (buffer.access == Access::kRead) {
      arrange_read(buffer, rerun);
    } else if (buffer.access == Access::kOverwrite) {
      add_output(buffer);
      // The new version takes the old one's room, as it would without remat.
      Engine& engine = arena_.engine();
      Value* old = buffer.managed->value();
      if (old->readers != nullptr && engine.is_over_budget()) continue;
      engine.drop(old);
      replaced_bytes_ += old->bytes;
    } else if (buffer.access == Access::kStatistics) {
      buffer.source = Binding::Source::kScratch;
      updates_for_good_ = true;
      if (Value* value = value_of(buffer)) state_.push_back(value);
    }
  }
  bind_operands(rerun);
  rerun.written_count = written_.size();
  if (kernel_.uses_cudnn_convolution && at::globalContext().benchmarkCuDNN()) {
    // PyTorch keeps the algorithms that it has timed for each thread. So this one must run the backward pass itself.
    rerun.only_thread = std::this_thread::get_id();
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  }
}

void FirstRun::bind_operands(Rerun& rerun) {
  for (size_t i = 0; i < storages_.size(); ++i) {
    const Buffer* buffer = buffer_of_operand_[i] == kNoBuffer ? nullptr : &buffers_[buffer_of_operand_[i]];
    rerun.bindings.emplace_back(*kernel_.operands[i].tensor,
                                buffer != nullptr ? buffer->source : Binding::Source::kNothing,
                                buffer != nullptr ? buffer->index : 0);
    if (buffer == nullptr) continue;
    if (buffer->first_operand == i) {
      if (buffer->is_checked) rerun.checked.push_back({buffer->first_operand});
      continue;
    }
    rerun.bindings.back().same_storage_as = buffer->first_operand;
    for (uint32_t earlier = buffer->first_operand; earlier < std::min(i, kMostOperandsSearched); ++earlier) {
      if (kernel_.operands[earlier].tensor == kernel_.operands[i].tensor)
        rerun.bindings.back().same_tensor_as = earlier;
    }
  }
  rerun.record = profile_->record;
}

bool FirstRun::is_copied(const Buffer& buffer) {
  const c10::Storage& storage = *buffer.storage;
  return buffer.managed == nullptr && storage.device().is_cpu() && storage.nbytes() <= kLargestCopiedOperand;
}

void FirstRun::arrange_read(Buffer& buffer, Rerun& rerun) {
  const c10::Storage& storage = *buffer.storage;
  if (is_copied(buffer)) {
    buffer.source = Binding::Source::kCopy;
    buffer.index = rerun.copies.size();
    rerun.copies.emplace_back(static_cast<const char*>(storage.data()), storage.nbytes());
    return;
  }
  Value* value = value_of(buffer);
  buffer.source = Binding::Source::kInput;
  buffer.index = inputs_.size();
  if (value == nullptr || value->is_external()) {
    arena_.mark_as_weights(storage);  // a block above the arena's capacity counts as external
    buffer.source = Binding::Source::kExternal;
    buffer.index = rerun.external_values.size();
    value = rerun.external_values.emplace_back(arena_.external_value_for(storage))->value;
  }
  inputs_.push_back(value);
}

Value* FirstRun::value_of(const Buffer& buffer) const {
  return buffer.managed != nullptr ? value_to_read(buffer.managed->value())
                                   : arena_.unmanaged_value(*buffer.storage->unsafeGetStorageImpl());
}

// The engine may end a result's lineage to free the input that could not be recomputed. That one is then to blame.
const char* FirstRun::inherited_cause() const {
  const auto largest = std::ranges::max_element(inputs_, {}, &Value::bytes);
  return largest == inputs_.end() ? nullptr : arena_.labels()[**largest].cause;
}

void FirstRun::label(const Value& value, const char* inherited_cause) {
  Label& label = arena_.labels()[value];
  label.cause = why_no_lineage_ == nullptr ? inherited_cause : cause_;
  if (why_no_lineage_ != nullptr) label.name = why_no_lineage_;
}

// A model names its parameters when it first runs. One that does not fit fails sooner, while they are initialized.
void FirstRun::label_written(const Buffer& buffer, const char* inherited_cause) {
  label(*buffer.managed->value(), inherited_cause);
  if (why_no_lineage_ == nullptr || !is_parameter(*buffer.tensor)) return;
  Label& written = arena_.labels()[*buffer.managed->value()];
  written.name = "parameters";
  written.kind = MemoryKind::kWeights;
}

}  // namespace remat::internal
