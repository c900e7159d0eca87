#include <remat/python/torch/ops/direct_run.h>

#include <remat/python/torch/arena/device_arena.h>
#include <remat/python/torch/ops/first_run.h>
#include <remat/python/torch/storage/exposure.h>

#include <absl/cleanup/cleanup.h>

namespace remat::internal {
namespace {

// A prime, so that the samples do not always fall on the same layers.
constexpr int kCallsForASample = 127;

// None is written, so those that are not managed need nothing.
class OpenOperands {
 public:
  explicit OpenOperands(DeviceArena& arena) : arena_(arena) {}
  OpenOperands(const OpenOperands&) = delete;
  OpenOperands& operator=(const OpenOperands&) = delete;
  ~OpenOperands() {
    for (ManagedStorage* storage : std::span(storages_).first(count_)) storage->take_back(false);
  }

  // False if the op must go the usual way.
  bool add(const at::Tensor& tensor) {
    if (!tensor.defined()) return true;
    if (!is_plain(*tensor.unsafeGetTensorImpl())) return false;
    c10::StorageImpl* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
    ManagedStorage* managed = ManagedStorage::of(storage);
    if (managed == nullptr) return storage->device() == arena_.device() || (tensor.is_cpu() && tensor.dim() == 0);
    const Value& value = *managed->value();
    if (&managed->arena() != &arena_ || !value.resident || managed->is_blank || count_ == storages_.size())
      return false;
    managed->loop_mark.note_use();
    managed->lend(false);
    storages_[count_++] = managed;
    return true;
  }
  bool is_empty() const { return count_ == 0; }

 private:
  DeviceArena& arena_;
  std::array<ManagedStorage*, 8> storages_;
  size_t count_ = 0;
};

void adopt_results(DeviceArena& arena, Allocations& allocations, std::span<const c10::IValue> results) {
  for (const c10::IValue& result : results) {
    c10::TensorImpl* tensor = result.toTensor().unsafeGetTensorImpl();
    if (!is_plain(*tensor)) continue;
    c10::StorageImpl& storage = *tensor->unsafe_storage().unsafeGetStorageImpl();
    Allocations::Request* request = allocations.find(storage.data());
    if (request == nullptr || request->bytes != storage.nbytes() || !ManagedStorage::can_adopt(storage)) continue;
    if (count_holders(storage) > 1 && count_holders(storage) > count_holders_among(storage, {&result.toTensor(), 1}))
      continue;
    Value* const value = request->value;
    allocations.take_result(*request, 0);
    ManagedStorage::adopt(arena, value, storage, tensor).loop_mark.stamp();
    arena.labels()[*value].name = kFromLoops;
  }
}

}  // namespace

void DirectRun::note_usual_run(DeviceArena& arena, const std::shared_ptr<OpRecord>& record) {
  arena_.store(&arena, std::memory_order_relaxed);
  record_ = record;
  // Its first few runs are timed.
  calls_until_sample_ = record->is_timed() ? kCallsForASample : kCallsForASample / 8;
}

bool DirectRun::try_to_run(const Onward& onward, const OpTraits& traits, torch::jit::Stack& stack) {
  if (!traits.is_simple || !LoopMark::is_in_loop() || this_thread().context != kOutsideOps) return false;
  DeviceArena* arena = arena_.load(std::memory_order_relaxed);
  return arena != nullptr &&
         arena->with_op_lock([&] { return --calls_until_sample_ > 0 && run_with_op_lock(onward, traits, stack); });
}

bool DirectRun::run_with_op_lock(const Onward& onward, const OpTraits& traits, torch::jit::Stack& stack) {
  DeviceArena& arena = *arena_.load(std::memory_order_relaxed);
  Engine& engine = arena.engine();
  if (!arena.is_active() || engine.is_over_budget() || (engine.host().has_budget() && engine.host().used_bytes() > 0) ||
      engine.has_pending_writes() || arena.is_stressed || arena.recordings > 0 ||
      arena.current_stream() != arena.main_stream())
    return false;
  // The copies keep the operands alive, and let the op start again.
  const size_t first = stack.size() - traits.access.size();
  const absl::InlinedVector<c10::IValue, 8> arguments(stack.begin() + static_cast<ptrdiff_t>(first), stack.end());
  if (traits.device >= 0 && arguments[traits.device].isDevice() &&
      arguments[traits.device].toDevice() != arena.device())
    return false;
  if (traits.is_random && arguments[traits.dropout].toDouble() != 0) return false;
  OpenOperands operands(arena);
  bool is_simple = true;
  for (const c10::IValue& argument : arguments)
    visit_tensors_in(argument, [&](const at::Tensor& tensor) { is_simple = is_simple && operands.add(tensor); });
  if (!is_simple || operands.is_empty()) return false;

  current_origin() = {current_module(), Pass::kForward};
  Shadow::drop_copies();
  static const Pattern kNoPattern;
  static const Placement kNoPlacement{};
  Allocations allocations(arena, traits.name, kNoPattern, kNoPlacement, 0);
  allocations.when_full = WhenFull::kFail;
  try {
    const KernelPhase phase;
    onward.call(stack);
  } catch (...) {
    if (!allocations.failure()) throw;
    if (!allocations.found_no_hole()) std::rethrow_exception(allocations.failure());
    stack.resize(first);
    stack.insert(stack.end(), arguments.begin(), arguments.end());
    return false;
  }
  adopt_results(arena, allocations, std::span(stack).subspan(first));
  record_->count_untimed_run();
  engine.advance_clock(record_->cost_ns());
  return true;
}

}  // namespace remat::internal
