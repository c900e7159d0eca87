#include <remat/python/torch/ops/first_run.h>

#include <remat/base/check.h>
#include <remat/python/torch/fusion/terms.h>
#include <remat/python/torch/ops/custom_op.h>
#include <remat/python/torch/ops/direct_run.h>
#include <remat/python/torch/ops/origins.h>
#include <remat/python/torch/storage/exposure.h>

#include <algorithm>

namespace remat::internal {
namespace {

// The recipe of a tensor that nothing has written.
class NoWork final : public Task {
 public:
  explicit NoWork(std::shared_ptr<OpRecord> record) : record_(std::move(record)) {}
  void run(const Placement& /*placement*/) override {}

 private:
  std::shared_ptr<OpRecord> record_;  // the ledger counts its evictions there
};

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
  profile_ = &find_profile();
  if (arena_.fuser().has_terms()) settle_terms_but_copies(arena_, kernel_, expected_bytes());
  gather_buffers();
  if (can_wait()) {
    execute_late();
    return {};
  }
  const std::vector<uint32_t> versions = kernel_.may_wait ? operand_versions() : std::vector<uint32_t>();
  Values outputs;
  try {
    outputs = execute_with_retries();
  } catch (const OutOfMemory&) {
    if (!make_blank_result()) throw;
    return std::move(results_);
  }

  if (kernel_.may_wait) note_raised_versions(versions);
  if (kernel_.direct_run != nullptr && why_no_lineage_ == kFromLoops && kernel_.device == arena_.device())
    kernel_.direct_run->note_usual_run(arena_, profile_->record);
  const char* cause = why_no_lineage_ == nullptr ? inherited_cause() : nullptr;
  for (size_t i = 0; i < written_.size(); ++i) written_[i]->hold(outputs[i]);
  for (const Buffer& buffer : buffers_) {
    if (buffer.managed == nullptr || !writes(buffer.access)) continue;
    buffer.managed->is_blank = false;
    buffer.managed->loop_mark.note_replaced();
    buffer.managed->loop_mark.stamp();
    if (buffer.had_lineage) label_written(buffer, cause);
  }
  close_buffers();
  for (const Adoption& adoption : adoptions_) adopt(adoption, cause);
  if (has_stopped_halfway_) std::rethrow_exception(failure_);
  return std::move(results_);
}

Values FirstRun::try_execute() {
  inputs_.clear();
  state_.clear();
  written_.clear();
  overwritten_input_ = -1;
  replaced_bytes_ = 0;
  has_lost_buffer_ = false;
  auto task = std::make_unique<KernelTask>(*this);
  why_no_lineage_ = find_why_no_lineage();
  rerun_ = why_no_lineage_ == nullptr ? &task->rerun.emplace(arena_, kernel_) : nullptr;
  rerun_ != nullptr ? arrange_with_lineage(*rerun_) : arrange_without_lineage();

  absl::InlinedVector<size_t, 4> output_bytes;
  for (const ManagedStorage* storage : written_) output_bytes.push_back(storage->nbytes());
  for (size_t i = 0; is_forecast_ && i < forecast_.results.size(); ++i)
    output_bytes.push_back(forecast_.results[i].bytes);
  const auto position_of = [&](size_t operand) {
    const uint32_t buffer = buffer_of_operand_[operand];
    const auto found =
        buffer < buffers_.size() ? std::ranges::find(inputs_, value_of(buffers_[buffer])) : inputs_.end();
    return found == inputs_.end() ? SIZE_MAX : static_cast<size_t>(found - inputs_.begin());
  };
  return arena_.engine().execute({.task = std::move(task),
                                  .name = kernel_.name,
                                  .inputs = inputs_,
                                  .output_bytes = output_bytes,
                                  .state = state_,
                                  .workspace_bytes = is_forecast_ ? forecast_.workspace_bytes : 0,
                                  .cost_ns = profile_->record->cost_ns(),
                                  .signature = profile_->record->signature(),
                                  .overwritten_input = overwritten_input_,
                                  .replaced_bytes = replaced_bytes_,
                                  .replayable = rerun_ != nullptr,
                                  .allocates = true,
                                  .only_writes = !kernel_.has_results && written_.empty(),
                                  .parts = kernel_.parts.by_input(position_of)});
}

void FirstRun::run(const Placement& placement) {
  if (std::exchange(has_begun_, true) && (updates_for_good_ || has_lost_buffer_)) std::rethrow_exception(failure_);
  if (rerun_ != nullptr) carry_over(arena_, rerun_->carried_over, placement);
  for (Buffer& buffer : buffers_) {
    if (buffer.managed == nullptr) continue;
    const bool is_output = rerun_ != nullptr && buffer.source == Binding::Source::kOutput;
    buffer.managed->open(is_output ? arena_.address(placement.outputs[buffer.index])
                                   : arena_.address_of(*value_of(buffer)));
    buffer.is_open = true;
  }
  for (size_t i = 0; rerun_ != nullptr && i < rerun_->checked.size(); ++i) {
    const c10::Storage& storage = storages_[rerun_->checked[i].binding];
    rerun_->checked[i].checksum = std::make_unique<Checksum>(arena_, storage.data(), storage.nbytes());
    arena_.has_checked_lineage = true;
  }
  // A kernel gives a tensor its new sizes before it allocates for them. Should that fail, they must not stay.
  absl::InlinedVector<Layout, 1> layouts;
  for (const Operand& operand : kernel_.operands) {
    c10::TensorImpl& tensor = *operand.tensor;
    if (writes(operand.access))
      layouts.push_back(
          {&tensor, c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides()), tensor.storage_offset()});
  }

  Allocations allocations(arena_, kernel_.name, forecast_, placement, written_.size());
  allocations.when_full = when_full_;
  try {
    results_ = run_counted(arena_, *profile_->record, true, allocations, [&] {
      Tensors results = kernel_.run();
      // A kernel in Python may catch anything, and go another way.
      if (allocations.failure() && allocations.when_full != WhenFull::kLetLibraryChoose && !updates_for_good_) {
        kernel_.forget_results();
        std::rethrow_exception(allocations.failure());
      }
      return results;
    });
  } catch (...) {
    return stop_after_failure(allocations, layouts);
  }
  if (allocations.failure() && !allocations.is_unusual) {
    const std::string note =
        concat(kernel_.name, " found no room for a workspace and chose another kernel, which may give other bits");
    if (arena_.kernel_profiles().with_another_algorithm.insert(profile_->record->signature()).second) warn(note);
    arena_.add_note(note);
    why_no_lineage_ = kMayNotRepeat;
  }
  take_results(allocations);
}

// It throws, unless the kernel's writes so far must stand. The call then ends as if it had succeeded, with no lineage.
void FirstRun::stop_after_failure(Allocations& allocations, std::span<const Layout> layouts) {
  failure_ = allocations.found_no_hole() ? std::make_exception_ptr(NoHole()) : std::current_exception();
  if (allocations.request_count() > known_requests_) {
    known_requests_ = allocations.request_count();
    allocations.lay_out_workspace(until_failure_);
    got_further_ = true;
  }
  for (const auto& [tensor, sizes, strides, offset] : layouts) {
    if (tensor->sizes() != c10::IntArrayRef(sizes)) tensor->set_sizes_and_strides(sizes, strides, offset);
    if (allocations.find(tensor->unsafe_storage().data()) != nullptr) results_.push_back(handle_of(*tensor));
  }
  // An `out` has grown already. Or an update has taken over its old version's block: PyTorch leaves it half written
  // after a bad index, and to start again from the old version would take a recomputation.
  const auto is_overwritten = [](const Buffer& buffer) { return buffer.access == Access::kOverwrite; };
  const bool is_short = allocations.failure() && !allocations.found_no_hole();
  has_stopped_halfway_ =
      std::ranges::none_of(buffers_, is_overwritten) && (!results_.empty() || (!written_.empty() && !is_short));
  if (!has_stopped_halfway_) {
    results_.clear();
    close_buffers();
    std::rethrow_exception(failure_);
  }
  why_no_lineage_ = allocations.failure() ? kResized : "tensors that an op was writing when it raised an error";
  if (allocations.failure() && !updates_for_good_ && !arena_.engine().failure_was_planted())
    failure_ = std::make_exception_ptr(StartAgain());
  allocations.is_unusual = true;
  take_results(allocations);
}

void FirstRun::take_results(Allocations& allocations) {
  bool has_resized = false;
  for (uint32_t position = 0; position < results_.size(); ++position) {
    c10::TensorImpl* result = results_[position].unsafeGetTensorImpl();
    if (!is_plain(*result)) continue;
    c10::StorageImpl& storage = *result->unsafe_storage().unsafeGetStorageImpl();
    Allocations::Request* request = allocations.find(storage.data());
    if (request == nullptr || request->bytes != storage.nbytes() || !ManagedStorage::can_adopt(storage)) continue;
    const bool is_resized = std::ranges::find(kernel_.operands, result, &Operand::tensor) != kernel_.operands.end();
    // Anyone else who has the storage may have its pointer too.
    if (!is_resized && count_holders(storage) > count_holders_among(storage, results_)) continue;
    has_resized = has_resized || is_resized;
    adoptions_.push_back({request->value, position});
    pattern_.results.push_back(allocations.take_result(*request, position));
  }
  if (has_resized && why_no_lineage_ == nullptr) why_no_lineage_ = kResized;
  profile_->family->may_allocate = allocations.request_count() > 0;
  if (allocations.is_unusual || kernel_.tunes_itself) return;
  allocations.lay_out_workspace(pattern_);
  if (has_resized) return;
  profile_->family->pattern.results = pattern_.results;
  if (kernel_.has_foreseeable_results) profile_->pattern = pattern_;
}

void FirstRun::conclude(Call& call, Values& outputs) {
  outputs.resize(written_.size());
  for (const Adoption& adoption : adoptions_) outputs.push_back(adoption.value);
  const auto was_replaced = [](const ManagedStorage* storage) { return storage->was_replaced(); };
  if (std::any_of(written_.begin(), written_.end(), was_replaced)) why_no_lineage_ = kResized;
  call.replayable = why_no_lineage_ == nullptr;
  call.workspace_bytes = pattern_.workspace_bytes;
  call.cost_ns = profile_->record->cost_ns();
  if (call.replayable) rerun_->pattern = pattern_;
}

void FirstRun::adopt(const Adoption& adoption, const char* cause) {
  const c10::TensorImpl& result = *results_[adoption.position].unsafeGetTensorImpl();
  c10::StorageImpl& storage = *result.unsafe_storage().unsafeGetStorageImpl();
  ManagedStorage& managed = ManagedStorage::adopt(arena_, adoption.value, storage, &result);
  managed.is_blank = kernel_.leaves_results_blank;
  managed.loop_mark.stamp();
  label(*adoption.value, cause);
  if (why_no_lineage_ == nullptr) return;
  Label& label = arena_.labels()[*adoption.value];
  if (label.origin.pass == Pass::kUpdate)
    label.kind = MemoryKind::kWorkspace;  // until the optimizer is seen to keep it
  if (label.origin.pass == Pass::kBackward && is_accumulating_gradient()) {
    label.name = kGradients;
    label.kind = MemoryKind::kGradients;
  }
  lend_to_running_custom_op(storage);
}

// Loaders allocate a whole model's bytes at once, only to warm PyTorch's cache. With a host budget that model may be
// larger than the device, so an `empty` that does not fit takes its room when it is first used.
bool FirstRun::make_blank_result() {
  Engine& engine = arena_.engine();
  if (!kernel_.leaves_results_blank || !engine.host().has_budget() || engine.failure_was_planted()) return false;
  if (running_custom_op() != nullptr) return false;
  const at::Tensor result = kernel_.result_without_bytes();
  if (!result.defined() || result.storage().nbytes() > arena_.engine().arena().capacity() + engine.host().budget())
    return false;
  Value* value =
      arena_.engine().add_blank(result.storage().nbytes(), {.task = std::make_unique<NoWork>(profile_->record),
                                                            .name = kernel_.name,
                                                            .signature = profile_->record->signature()});
  ManagedStorage::adopt(arena_, value, *result.storage().unsafeGetStorageImpl(), result.unsafeGetTensorImpl())
      .is_blank = true;
  results_ = {result};
  return true;
}

void FirstRun::close_buffers() {
  for (Buffer& buffer : buffers_) {
    if (!std::exchange(buffer.is_open, false) || buffer.managed->close()) continue;
    buffer.managed = nullptr;
    has_lost_buffer_ = true;
  }
}

}  // namespace remat::internal
