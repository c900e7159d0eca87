#include <remat/python/torch/ops/custom_op.h>

#include <remat/base/check.h>
#include <remat/base/lasting_name.h>
#include <remat/python/torch/arena/checksum.h>
#include <remat/python/torch/arena/device_arena.h>
#include <remat/python/torch/fusion/terms.h>
#include <remat/python/torch/ops/op_traits.h>
#include <remat/python/torch/storage/borrow.h>
#include <remat/python/torch/storage/exposure.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <map>

namespace remat::internal {
namespace {

// Their functional ops are pure, but for those of the backward pass, which may use atomics.
constexpr std::array kPureLibraries{"bitsandbytes::", "flash_attn::", "flash_attn_3::", "torchao::", "torchvision::"};

bool is_known_to_be_pure(std::string_view name) {
  return std::ranges::any_of(kPureLibraries, [&](const char* library) { return name.starts_with(library); }) &&
         name.find("backward") == std::string_view::npos && name.find("bwd") == std::string_view::npos;
}

struct Definitions {
  static Definitions& instance() {
    static auto* const definitions = new Definitions;
    return *definitions;
  }

  std::mutex mutex;
  std::map<std::pair<std::string, std::string>, CustomOp*> by_name_and_overload;
};

// A tensor's Python object holds it too.
size_t count_references(const c10::TensorImpl& tensor) {
  const size_t count = c10::raw::intrusive_ptr::use_count(const_cast<c10::TensorImpl*>(&tensor));
  return count - (tensor.pyobj_slot()->load_pyobj() != nullptr ? 1 : 0);
}

class CustomCall;
thread_local CustomCall* innermost_call = nullptr;

class CustomCall {
 public:
  explicit CustomCall(Kernel& kernel)
      : kernel_(kernel),
        is_checked_(kernel.custom->checked_calls_left > 0),
        scope_(gather_operands()),
        outer_(std::exchange(innermost_call, this)),
        outer_context_(std::exchange(this_thread().context, ++latest_context)) {}
  CustomCall(const CustomCall&) = delete;
  CustomCall& operator=(const CustomCall&) = delete;
  ~CustomCall() {
    innermost_call = outer_;
    this_thread().context = outer_context_;
    only_with_state_lock([&] { operands_.clear(); });
  }

  const CustomOp& op() const { return *kernel_.custom; }
  void lend(c10::StorageImpl& storage) { scope_.borrow().add({{{&storage, true}}}); }
  void note_stream(const void* address, c10::Stream stream) { other_streams_.emplace_back(address, stream); }

  Tensors run() {
    with_op_lock([&] { note_operands(); });
    Tensors results;
    try {
      results = kernel_.run();
      if (kernel_.is_collective) kernel_.wait_for_work();
    } catch (...) {
      with_op_lock([&] { expose_what_it_kept({}); });
      throw;
    }
    with_op_lock([&] {
      find_undeclared_writes();
      expose_what_it_kept(results);
      adopt_results(results);
    });
    return results;
  }

 private:
  struct LentOperand {
    const Operand* operand;
    c10::Storage storage;
    const void* address = nullptr;
    size_t references = 0;     // to the tensor
    size_t other_holders = 0;  // of the storage, beside the operands
    std::unique_ptr<Checksum> checksum{};
  };

  template <class Action>
  void with_op_lock(Action action) {
    DeviceArena* arena = DeviceArena::find(operands_.empty() ? kernel_.device : operands_[0].storage.device());
    if (arena != nullptr) return arena->with_op_lock(action);
    const OpLock op_lock;
    action();
  }

  std::vector<Borrow::Item> gather_operands() {
    std::vector<Borrow::Item> items;
    for (const Operand& operand : kernel_.operands) {
      c10::StorageImpl* storage = storage_near_arena(*operand.tensor);
      if (storage == nullptr) continue;
      items.push_back({storage, is_checked_ || writes(operand.access)});
      operands_.push_back({&operand, operand.tensor->unsafe_storage()});
      tensors_.push_back(handle_of(*operand.tensor));
    }
    return items;
  }

  void note_operands() {
    for (LentOperand& each : operands_) {
      const c10::StorageImpl& storage = *each.storage.unsafeGetStorageImpl();
      each.address = storage.data();
      each.references = count_references(*each.operand->tensor);
      each.other_holders = count_holders(storage) - count_holders_among(storage, tensors_);
      if (is_checked_ && !writes(each.operand->access) && Checksum::can_take(each.address))
        each.checksum =
            std::make_unique<Checksum>(*DeviceArena::find(storage.device()), each.address, storage.nbytes());
    }
  }

  void find_undeclared_writes() {
    if (!is_checked_) return;
    for (const LentOperand& each : operands_) {
      // A write through another operand on the same storage says nothing of this one.
      const auto writes_it = [&](const LentOperand& other) {
        return writes(other.operand->access) && other.storage.is_alias_of(each.storage);
      };
      if (!each.checksum || each.operand->argument >= 64 || std::ranges::any_of(operands_, writes_it)) continue;
      if (each.storage.data() != each.address || !each.checksum->still_holds_for(each.address))
        kernel_.custom->undeclared_writes |= uint64_t{1} << each.operand->argument;
    }
    --kernel_.custom->checked_calls_left;
  }

  // A NumPy array, a DLPack capsule or a cache that outlives the call shows as a reference that nothing explains.
  bool is_kept(const c10::StorageImpl& storage, std::span<const at::Tensor> results) const {
    if (kernel_.is_collective) return false;  // only its finished Work object holds it
    size_t expected = 1;                      // the caller's
    bool is_operand = false;
    for (const LentOperand& each : operands_) {
      if (each.storage.unsafeGetStorageImpl() != &storage) continue;
      if (!std::exchange(is_operand, true)) expected += each.other_holders;
      const c10::TensorImpl* tensor = each.operand->tensor;
      const auto is_on_it = [&](const at::Tensor& result) { return count_holders_among(storage, {&result, 1}) > 0; };
      if (count_references(*tensor) > each.references && std::ranges::none_of(results, is_on_it)) return true;
    }
    Tensors known(tensors_.begin(), tensors_.end());
    known.insert(known.end(), results.begin(), results.end());
    return count_holders(storage) > expected + count_holders_among(storage, known);
  }

  void expose_what_it_kept(std::span<const at::Tensor> results) {
    for (const c10::intrusive_ptr<c10::StorageImpl>& storage : scope_.borrow().managed_storages()) {
      ManagedStorage& managed = *ManagedStorage::of(storage.get());
      if (managed.was_replaced()) continue;
      DeviceArena& arena = managed.arena();
      const void* address = storage->data();
      const auto is_its_own = [&](const auto& use) { return use.first == address; };
      if (!is_kept(*storage, results) && std::ranges::none_of(other_streams_, is_its_own)) continue;
      mark_escaped(managed, kBehindPointer);
      for (const auto& [used, stream] : std::vector(other_streams_)) {
        if (used == address) arena.note_stream(address, stream);
      }
    }
  }

  // C++ may allocate with no op.
  void adopt_results(std::span<const at::Tensor> results) {
    for (const at::Tensor& result : results) {
      c10::StorageImpl* storage = result.defined() ? storage_near_arena(*result.unsafeGetTensorImpl()) : nullptr;
      if (storage == nullptr || ManagedStorage::of(storage) != nullptr) continue;
      if (count_holders(*storage) > count_holders_among(*storage, results)) continue;
      if (const ManagedStorage* managed = adopt_escaped(*storage, result.unsafeGetTensorImpl(), kFromCustomOps))
        managed->arena().labels()[*managed->value()].cause = op().cause;
    }
  }

  static inline std::atomic<uint64_t> latest_context = kOutsideOps;

  Kernel& kernel_;
  bool is_checked_;
  std::vector<LentOperand> operands_;
  Tensors tensors_;  // the same
  BorrowScope scope_;
  CustomCall* outer_;
  uint64_t outer_context_;
  std::vector<std::pair<const void*, c10::Stream>> other_streams_;
};

}  // namespace

CustomOp& CustomOp::define(const c10::FunctionSchema& schema, bool is_functional) {
  const std::string remedy =
      is_functional
          ? concat(". If it is a pure function of its arguments, call remat.allow_recompute(\"", schema.name(), "\")")
          : ". Raise the budget";
  auto* op = new CustomOp{lasting_name(schema.name()), is_functional,
                          lasting_name(concat("the custom op ", schema.name(), " is not recomputed", remedy))};
  op->may_be_recomputed = is_functional && is_known_to_be_pure(schema.name());
  const std::lock_guard lock(Definitions::instance().mutex);
  Definitions::instance().by_name_and_overload[{schema.name(), schema.overload_name()}] = op;
  return *op;
}

size_t CustomOp::allow_recompute(const std::string& name) {
  const std::lock_guard lock(Definitions::instance().mutex);
  const auto& all = Definitions::instance().by_name_and_overload;
  size_t count = 0;
  for (auto next = all.lower_bound({name, ""}); next != all.end() && next->first.first == name; ++next) {
    if (!next->second->is_functional || next->second->undeclared_writes != 0) continue;
    next->second->may_be_recomputed = true;
    ++count;
  }
  return count;
}

void CustomOp::stop_recomputing() {
  may_be_recomputed = false;
  cause = lasting_name(concat("the custom op ", name, " uses tensors that are not its arguments, and so is not ",
                              "recomputed. Pass them as arguments"));
}

HiddenTensor::HiddenTensor(const CustomOp& custom)
    : Error(concat("remat: ", custom.name, " cannot be recomputed, since it uses a tensor that is not one of its ",
                   "arguments")),
      op(&custom) {}

void run_custom_op(Kernel& kernel) {
  if (DeviceArena* arena = DeviceArena::find(kernel.device); arena != nullptr && arena->is_active()) {
    arena->with_op_lock([&] {
      const size_t bytes = likely_allocations(kernel);
      settle_terms(*arena, kernel, bytes);  // or else they would be written into the hole
      arena->engine().open_spare_hole(bytes);
    });
  }
  const Tensors results = CustomCall(kernel).run();
  if (innermost_call == nullptr) return;
  for (const at::Tensor& result : results) {
    c10::StorageImpl* storage = result.defined() ? storage_near_arena(*result.unsafeGetTensorImpl()) : nullptr;
    const auto is_on_it = [&](const Operand& operand) {
      return operand.tensor->unsafe_storage().unsafeGetStorageImpl() == storage;
    };
    if (storage != nullptr && std::ranges::none_of(kernel.operands, is_on_it))
      DeviceArena::find(storage->device())->with_op_lock([&] { lend_to_running_custom_op(*storage); });
  }
}

const CustomOp* running_custom_op() { return innermost_call == nullptr ? nullptr : &innermost_call->op(); }

void lend_to_running_custom_op(c10::StorageImpl& storage) {
  if (innermost_call != nullptr) innermost_call->lend(storage);
}

void note_stream_in_custom_op(const void* address, c10::Stream stream) {
  if (innermost_call != nullptr) innermost_call->note_stream(address, stream);
}

bool& is_coalescing_collectives() {
  thread_local bool is_coalescing = false;
  return is_coalescing;
}

}  // namespace remat::internal
