#include <remat/python/torch/ops/first_run.h>

#include <remat/base/check.h>
#include <remat/base/hash.h>
#include <remat/python/torch/ops/origins.h>

#include <algorithm>

namespace remat::internal {
namespace {

constexpr uint32_t kNoBuffer = UINT32_MAX;
constexpr size_t kLargestCopiedOperand = 4096;
constexpr size_t kMostOperandsSearched = 16;
constexpr int kMostAttempts = 8;

Access together(Access a, Access b) {
  if (a == b && a != Access::kOverwrite) return a;
  if (std::min(a, b) == Access::kShape) return std::max(a, b);
  return Access::kUpdate;
}

bool covers_its_storage(const c10::TensorImpl& tensor) {
  return tensor.is_non_overlapping_and_dense() &&
         static_cast<size_t>(tensor.numel()) * tensor.itemsize() == tensor.unsafe_storage().nbytes();
}

bool is_parameter(c10::TensorImpl& tensor) {
  if (!tensor.requires_grad()) return false;
  const at::Tensor handle(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(&tensor));
  return handle.is_view() ? handle._base().requires_grad() && handle._base().is_leaf() : handle.is_leaf();
}

double count_flops(const Kernel& kernel) {
  const auto& operands = kernel.operands;
  if (kernel.arithmetic == Arithmetic::kSlight || operands.size() < 2) return 0;
  size_t first = 0;
  if (kernel.arithmetic == Arithmetic::kProduct)
    first = operands.size() - (writes(operands.back().access) && operands.size() > 2 ? 3 : 2);
  const c10::TensorImpl& a = *operands[first].tensor;
  const c10::TensorImpl& b = *operands[first + 1].tensor;
  if (a.dim() < 2 || b.dim() < 2 || a.numel() == 0) return 0;
  const auto elements = static_cast<double>(a.numel());
  if (kernel.arithmetic == Arithmetic::kProduct) return 2 * elements * static_cast<double>(b.size(-1));
  if (kernel.arithmetic == Arithmetic::kAttention) return 4 * elements * static_cast<double>(b.size(-2));
  return 2 * elements * static_cast<double>(b.numel()) / static_cast<double>(a.size(1));
}

double modelled_ns(const Kernel& kernel, const Throughput& rates) {
  double bytes = 0;
  for (const Operand& operand : kernel.operands)
    bytes += static_cast<double>(operand.tensor->numel()) * static_cast<double>(operand.tensor->itemsize());
  constexpr double kWithResults = 1.5;
  return rates.launch_ns +
         std::max(kWithResults * bytes / rates.bytes_per_ns, count_flops(kernel) / rates.flops_per_ns);
}

}  // namespace

class FirstRun::KernelTask final : public Task {
 public:
  explicit KernelTask(FirstRun& first) : first_(first) {}

  void run(const Placement& placement) override { placement.first_run ? first_.run(placement) : rerun->run(placement); }
  void conclude(Call& call, Values& outputs) override { first_.conclude(call, outputs); }

  std::optional<Rerun> rerun;

 private:
  FirstRun& first_;  // gone once the call has ended
};

FirstRun::FirstRun(DeviceArena& arena, Kernel& kernel, std::span<const c10::Storage> storages)
    : arena_(arena), kernel_(kernel), storages_(storages) {}

Tensors FirstRun::execute() {
  kernel_.may_run_twice = true;
  gather_buffers();
  habit_ = &find_habit();
  is_forecast_ = habit_->pattern.has_value();
  forecast_ = habit_->pattern.value_or(habit_->family->pattern);
  const Values outputs = execute_with_retries();

  for (size_t i = 0; i < written_.size(); ++i) written_[i]->hold(outputs[i]);
  for (const Adoption& adoption : adoptions_) adopt(adoption);
  for (const Buffer& buffer : buffers_) {
    if (buffer.managed != nullptr && writes(buffer.access)) buffer.managed->is_blank = false;
  }
  close_buffers();
  return std::move(results_);
}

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
      continue;
    }
    ManagedStorage* managed = ManagedStorage::of(storage);
    buffers_.push_back({&storages_[i], operand.tensor, access,
                        managed != nullptr && &managed->arena() == &arena_ ? managed : nullptr});
  }
  for (Buffer& buffer : buffers_) {
    if (buffer.managed == nullptr || !buffer.managed->is_blank) continue;
    if (buffer.access == Access::kWrite) buffer.access = Access::kOverwrite;
    // Whatever it holds, it must hold the same each time that it is read.
    if (buffer.access == Access::kRead) arena_.engine().end_lineage(buffer.managed->value());
  }
}

const char* FirstRun::find_why_no_lineage() {
  const Pass pass = current_origin().pass;
  if (pass == Pass::kUpdate) return "results of the optimizer's step";
  // A gradient is used once, and soon. A checkpoint's second forward pass has grad mode on.
  if (pass == Pass::kBackward && !c10::GradMode::is_enabled()) return "results of the backward pass";
  if (!kernel_.repeats_its_bits) return "results of ops that may not repeat their bits";
  for (size_t i = 0; i < storages_.size(); ++i) {
    if (buffer_of_operand_[i] == kNoBuffer && writes(kernel_.operands[i].access))
      return "results of ops that resize a tensor";
  }
  for (const Buffer& buffer : buffers_) {
    if (const char* reason = why_untrusted(buffer)) return reason;
  }
  return nullptr;
}

const char* FirstRun::why_untrusted(const Buffer& buffer) {
  if (buffer.access == Access::kStatistics) return nullptr;
  if (writes(buffer.access)) {
    const bool has_versions =
        buffer.managed != nullptr && buffer.managed->value()->has_lineage && !is_parameter(*buffer.tensor);
    return has_versions ? nullptr : "results of ops that also write a lasting tensor";
  }
  if (buffer.managed != nullptr) return nullptr;
  const c10::Storage& storage = *buffer.storage;
  constexpr const char* kUnwatched = "results computed from memory that remat cannot watch";
  if (storage.data() == nullptr) return kUnwatched;
  if (storage.device() != arena_.device()) {
    const bool is_scalar =
        storage.device().is_cpu() && buffer.tensor->dim() == 0 && storage.nbytes() <= kLargestCopiedOperand;
    return is_scalar ? nullptr : "tensors copied from another device";
  }
  if (storage.device().is_cpu() && storage.nbytes() <= kLargestCopiedOperand) return nullptr;
  LooseBlock* block = arena_.find_loose(storage.data());
  if (block != nullptr ? block->is_weights : arena_.is_weights(*storage.unsafeGetStorageImpl())) return nullptr;
  if (!is_parameter(*buffer.tensor)) return kUnwatched;
  block != nullptr ? void(block->is_weights = true) : arena_.mark_as_weights(storage);
  return nullptr;
}

Habit& FirstRun::find_habit() {
  auto family = reinterpret_cast<uintptr_t>(kernel_.name);
  uint64_t sizes = kernel_.settings;
  for (const Operand& operand : kernel_.operands) {
    const c10::TensorImpl& tensor = *operand.tensor;
    family = mix(mix(family, tensor.dtype().toScalarType()), tensor.dim());
    for (const int64_t size : tensor.sizes()) sizes = mix(sizes, size);
    for (const int64_t stride : tensor.strides()) sizes = mix(sizes, stride);
  }
  const uint64_t signature = mix(family, sizes);
  if (Habit* known = arena_.habits().find(signature)) return *known;
  return arena_.habits().add(kernel_.name, signature, family, modelled_ns(kernel_, arena_.backend().throughput()));
}

void FirstRun::arrange_without_lineage() {
  for (const Buffer& buffer : buffers_) {
    const bool is_written = writes(buffer.access);
    writes_for_good_ = writes_for_good_ || is_written;
    if (buffer.storage->device() != arena_.device()) continue;
    Value* value = buffer.managed != nullptr ? buffer.managed->value()
                                             : arena_.unmanaged_value(*buffer.storage->unsafeGetStorageImpl());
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
      Residency& residency = arena_.engine().residency();
      Value* old = buffer.managed->value();
      if (old->readers == nullptr || !residency.is_short()) residency.drop(old);
    } else if (buffer.access == Access::kStatistics) {
      buffer.source = Binding::Source::kScratch;
      writes_for_good_ = true;
      Value* value = buffer.managed != nullptr ? buffer.managed->value()
                                               : arena_.unmanaged_value(*buffer.storage->unsafeGetStorageImpl());
      if (value != nullptr) state_.push_back(value);
    }
  }
  for (size_t i = 0; i < storages_.size(); ++i) {
    const Buffer* buffer = buffer_of_operand_[i] == kNoBuffer ? nullptr : &buffers_[buffer_of_operand_[i]];
    rerun.bindings.emplace_back(*kernel_.operands[i].tensor,
                                buffer != nullptr ? buffer->source : Binding::Source::kNothing,
                                buffer != nullptr ? buffer->index : 0);
  }
  rerun.written_count = written_.size();
  rerun.record = habit_->record;
}

void FirstRun::arrange_read(Buffer& buffer, Rerun& rerun) {
  const c10::Storage& storage = *buffer.storage;
  if (buffer.managed == nullptr && storage.device().is_cpu() && storage.nbytes() <= kLargestCopiedOperand) {
    buffer.source = Binding::Source::kCopy;
    buffer.index = rerun.copies.size();
    rerun.copies.emplace_back(static_cast<const char*>(storage.data()), storage.nbytes());
    return;
  }
  Value* value =
      buffer.managed != nullptr ? buffer.managed->value() : arena_.unmanaged_value(*storage.unsafeGetStorageImpl());
  buffer.source = Binding::Source::kInput;
  buffer.index = inputs_.size();
  if (value == nullptr || value->is_outsider()) {
    arena_.mark_as_weights(storage);  // a stranded block is like a foreign one
    buffer.source = Binding::Source::kOutsider;
    buffer.index = rerun.outsiders.size();
    value = rerun.outsiders.emplace_back(arena_.outsider_for(storage))->value;
  }
  inputs_.push_back(value);
}

Values FirstRun::try_execute() {
  inputs_.clear();
  state_.clear();
  written_.clear();
  overwritten_input_ = -1;
  auto task = std::make_unique<KernelTask>(*this);
  why_no_lineage_ = find_why_no_lineage();
  rerun_ = why_no_lineage_ == nullptr ? &task->rerun.emplace(arena_, kernel_) : nullptr;
  rerun_ != nullptr ? arrange_with_lineage(*rerun_) : arrange_without_lineage();

  absl::InlinedVector<size_t, 4> output_bytes;
  for (const ManagedStorage* storage : written_) output_bytes.push_back(storage->nbytes());
  for (size_t i = 0; is_forecast_ && i < forecast_.results.size(); ++i)
    output_bytes.push_back(forecast_.results[i].bytes);
  return arena_.engine().execute({.task = std::move(task),
                                  .name = kernel_.name,
                                  .inputs = inputs_,
                                  .output_bytes = output_bytes,
                                  .state = state_,
                                  .workspace_bytes = is_forecast_ ? forecast_.workspace_bytes : 0,
                                  .cost_ns = habit_->record->cost_ns(),
                                  .signature = habit_->record->signature(),
                                  .overwritten_input = overwritten_input_,
                                  .replayable = rerun_ != nullptr,
                                  .allocates = true,
                                  .only_writes = !kernel_.has_results && written_.empty()});
}

// A kernel's operands cannot move while it runs, and may leave no hole for what it asks. Told of that beforehand, the
// engine can make one. A forecast may also ask for too much, since results and temporaries need not all exist at once.
Values FirstRun::execute_with_retries() {
  bool may_drop_forecast = is_forecast_;
  for (int attempt = 1;; ++attempt) {
    try {
      return try_execute();
    } catch (const OutOfMemory&) {
      if (attempt == kMostAttempts || (has_begun_ && writes_for_good_)) throw;
      const size_t wanted = std::exchange(bytes_until_failure_, 0);
      if (arena_.take_over_freed_memory()) continue;
      if (wanted == 0 && !may_drop_forecast) throw;
      may_drop_forecast = false;
      is_forecast_ = wanted > 0;
      forecast_.results.clear();
      forecast_.workspace_bytes = wanted;
    }
  }
}

void FirstRun::run(const Placement& placement) {
  if (std::exchange(has_begun_, true) && writes_for_good_) std::rethrow_exception(failure_);
  if (rerun_ != nullptr) carry_over(arena_, rerun_->carried_over, placement);
  for (const Buffer& buffer : buffers_) {
    if (buffer.managed == nullptr) continue;
    const bool is_output = rerun_ != nullptr && buffer.source == Binding::Source::kOutput;
    buffer.managed->open(is_output ? arena_.address(placement.outputs[buffer.index])
                                   : arena_.address_of(*buffer.managed->value()));
  }
  Allocations allocations(arena_, kernel_.name, forecast_, placement, written_.size());
  try {
    results_ = run_counted(arena_, *habit_->record, true, allocations, [&] { return kernel_.run(); });
  } catch (...) {
    failure_ = std::current_exception();
    bytes_until_failure_ = allocations.workspace_bytes();
    if (close_buffers()) writes_for_good_ = true;
    throw;
  }
  if (allocations.failure()) {
    arena_.add_note(
        concat(kernel_.name, " found no room for a workspace and chose another kernel, which may give other bits"));
    why_no_lineage_ = "results of ops that may not repeat their bits";
  }
  take_results(allocations);
}

void FirstRun::take_results(Allocations& allocations) {
  for (uint32_t position = 0; position < results_.size(); ++position) {
    const at::Tensor& result = results_[position];
    if (!is_plain(*result.unsafeGetTensorImpl())) continue;
    const c10::Storage& storage = result.storage();
    Allocations::Request* request = allocations.find(storage.data());
    if (request == nullptr || request->bytes != storage.nbytes()) continue;
    // Anyone else who shares the storage would keep the old one.
    size_t sharers = 0;
    for (auto other = results_.begin() + position; other != results_.end() && sharers < storage.use_count(); ++other) {
      const auto is_same = [&](const at::Tensor& earlier) { return earlier.is_same(*other); };
      if (other->unsafeGetTensorImpl()->unsafe_storage().is_alias_of(storage) &&
          std::none_of(results_.begin() + position, other, is_same))
        ++sharers;
    }
    if (sharers != storage.use_count()) continue;
    adoptions_.push_back({request->value, position});
    pattern_.results.push_back(allocations.take_result(*request, position));
  }
  if (allocations.is_unusual || kernel_.tunes_itself) return;
  pattern_.workspace_bytes = allocations.workspace_bytes();
  habit_->family->pattern.results = pattern_.results;
  if (kernel_.has_foreseeable_results) habit_->pattern = pattern_;
}

void FirstRun::conclude(Call& call, Values& outputs) {
  outputs.resize(written_.size());
  for (const Adoption& adoption : adoptions_) outputs.push_back(adoption.value);
  const auto was_replaced = [](const ManagedStorage* storage) { return storage->was_replaced(); };
  if (std::any_of(written_.begin(), written_.end(), was_replaced))
    why_no_lineage_ = "results of ops that resize a tensor";
  call.replayable = why_no_lineage_ == nullptr;
  call.workspace_bytes = pattern_.workspace_bytes;
  call.cost_ns = habit_->record->cost_ns();
  if (call.replayable) rerun_->pattern = pattern_;
}

void FirstRun::adopt(const Adoption& adoption) {
  const c10::Storage old = results_[adoption.position].storage();
  auto managed =
      c10::make_intrusive<ManagedStorage>(arena_, adoption.value, *results_[adoption.position].unsafeGetTensorImpl());
  managed->is_blank = kernel_.leaves_results_blank;
  const c10::Storage storage(c10::intrusive_ptr<c10::StorageImpl>(std::move(managed)));
  old.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().release_context();
  for (size_t i = adoption.position; i < results_.size() && old.use_count() > 1; ++i) {
    c10::TensorImpl& tensor = *results_[i].unsafeGetTensorImpl();
    if (tensor.unsafe_storage().is_alias_of(old)) tensor.set_storage_keep_dtype(storage);
  }
  if (why_no_lineage_ == nullptr) return;
  Label& label = arena_.labels()[*adoption.value];
  label.name = why_no_lineage_;
  if (label.origin.pass == Pass::kUpdate)
    label.kind = MemoryKind::kWorkspace;  // until the optimizer is seen to keep it
  if (label.origin.pass == Pass::kBackward && is_accumulating_gradient()) {
    label.name = kGradients;
    label.kind = MemoryKind::kGradients;
  }
}

bool FirstRun::close_buffers() {
  bool has_lost_one = false;
  for (Buffer& buffer : buffers_) {
    if (buffer.managed == nullptr) continue;
    buffer.managed->close();
    if (buffer.managed->value() != nullptr) continue;
    buffer.managed = nullptr;
    has_lost_one = true;
  }
  return has_lost_one;
}

}  // namespace remat::internal
