// A part of an optimizer's step, as a call that the engine may run later (runtime/engine/pending_writes.h).
#include <remat/python/torch/ops/first_run.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace remat::internal {
namespace {

// It holds no tensor, only their layouts.
class LateTask final : public Task {
 public:
  LateTask(DeviceArena& arena, Kernel& kernel) : rerun(arena, kernel) {}

  void run(const Placement& placement) override {
    placement.host != nullptr ? run_on_host(placement) : run_on_device(placement);
  }

  Rerun rerun;
  std::unique_ptr<HostKernel> on_host;

 private:
  // Its workspace is set aside, so only a failure that a test has planted could stop it halfway. That one waits.
  void run_on_device(const Placement& placement) {
    Engine& engine = rerun.arena.engine();
    const absl::Cleanup replant = [&engine, placements = engine.fail_placement(0)] {
      engine.fail_placement(placements);
    };
    rerun.run(placement);
  }

  void run_on_host(const Placement& placement) const {
    std::vector<HostKernel::Bytes> operands;
    for (const Binding& binding : rerun.bindings) {
      const bool is_state = binding.source == Binding::Source::kState;
      std::byte* storage = placement.host + (is_state ? placement.state : placement.inputs)[binding.index];
      operands.push_back({storage + static_cast<size_t>(binding.offset) * binding.dtype.itemsize(),
                          c10::multiply_integers(binding.sizes)});
    }
    on_host->run(operands, placement.host + placement.inputs.back());
  }
};

}  // namespace

std::vector<uint32_t> FirstRun::operand_versions() const {
  std::vector<uint32_t> versions;
  for (const Operand& operand : kernel_.operands) {
    const c10::VariableVersion& counter = operand.tensor->version_counter();
    versions.push_back(counter.enabled() ? counter.current_version() : 0);
  }
  return versions;
}

// A late run is on other tensors, so the program's own must be marked as changed when it asks.
void FirstRun::note_raised_versions(const std::vector<uint32_t>& before) {
  const std::vector<uint32_t> after = operand_versions();
  profile_->raises_version.resize(after.size());
  for (size_t i = 0; i < after.size(); ++i) profile_->raises_version[i] = after[i] != before[i];
}

// A kernel that has never run might raise an error, which must come from its own op.
bool FirstRun::can_wait() const {
  const auto is_watched = [](const Buffer& buffer) {
    if (is_copied(buffer)) return !writes(buffer.access);
    return buffer.managed != nullptr && !buffer.managed->is_blank && !buffer.managed->is_lent() &&
           !buffer.managed->value()->has_lineage && !buffer.is_out;
  };
  return kernel_.may_wait && !kernel_.has_results && profile_->pattern && !profile_->raises_version.empty() &&
         arena_.engine().is_streaming() && std::ranges::all_of(buffers_, is_watched) &&
         std::ranges::all_of(storages_, [](const c10::Storage& storage) { return static_cast<bool>(storage); });
}

void FirstRun::execute_late() {
  auto task = std::make_unique<LateTask>(arena_, kernel_);
  for (Buffer& buffer : buffers_) {
    if (!writes(buffer.access)) {
      arrange_read(buffer, task->rerun);
      continue;
    }
    buffer.source = Binding::Source::kState;
    buffer.index = state_.size();
    state_.push_back(buffer.managed->value());
  }
  bind_operands(task->rerun);
  if (profile_->pattern) task->rerun.pattern = *profile_->pattern;

  // The host takes operands that each have a value of their own.
  if (kernel_.on_host != nullptr && inputs_.size() + state_.size() == storages_.size()) {
    const at::Tensor extra = std::move(kernel_.on_host->extra_input);
    const ManagedStorage* managed = ManagedStorage::of(extra.storage().unsafeGetStorageImpl());
    if (managed != nullptr) {
      arena_.engine().end_lineage(inputs_.emplace_back(managed->value()));
      task->on_host = std::move(kernel_.on_host);
    }
  }
  const bool may_run_on_host = task->on_host != nullptr;
  const size_t workspace_bytes = task->rerun.pattern.workspace_bytes;
  arena_.engine().execute({.task = std::move(task),
                           .name = kernel_.name,
                           .inputs = inputs_,
                           .state = state_,
                           .workspace_bytes = workspace_bytes,
                           .cost_ns = profile_->record->cost_ns(),
                           .signature = profile_->record->signature(),
                           .replayable = false,
                           .allocates = true,
                           .only_writes = true,
                           .may_wait = true,
                           .may_run_on_host = may_run_on_host});
  for (const Buffer& buffer : buffers_) {
    if (writes(buffer.access)) buffer.managed->note_late_write();
  }
  for (size_t i = 0; i < kernel_.operands.size(); ++i) {
    if (profile_->raises_version[i] && kernel_.operands[i].tensor->version_counter().enabled())
      kernel_.operands[i].tensor->bump_version();
  }
}

}  // namespace remat::internal
