// Autograd numbers its nodes as the forward pass makes them. So a log of which module was running from which number on
// tells whose gradient each node computes.
#include <remat/python/torch/ops/origins.h>

#include <ATen/SequenceNumber.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>

namespace remat::internal {
namespace {

constexpr size_t kMostModuleChanges = 1 << 18;

struct ThreadOrigin {
  ModuleId module = kNoModule;
  bool is_in_optimizer = false;
  // The latest top-level call.
  ModuleId top_module = kNoModule;
  uint32_t call = 0;  // if it has no gradients
  bool is_loop = false;

  uint32_t call_without_gradients() const { return module == kNoModule ? 0 : call; }
};
thread_local ThreadOrigin thread_origin;

class ModuleLog {
 public:
  void add(uint64_t number, ModuleId module) {
    const std::lock_guard lock(mutex_);
    // Each thread counts for itself. The latest to run a forward pass is taken to be the one that matters.
    while (!changes_.empty() && changes_.back().first >= number) changes_.pop_back();
    if (changes_.size() == kMostModuleChanges) changes_.pop_front();
    changes_.emplace_back(number, module);
  }

  ModuleId find(uint64_t number) {
    const std::lock_guard lock(mutex_);
    const auto after = std::upper_bound(changes_.begin(), changes_.end(), std::pair(number, UINT32_MAX));
    return after == changes_.begin() ? kNoModule : std::prev(after)->second;
  }

 private:
  std::mutex mutex_;
  std::deque<std::pair<uint64_t, ModuleId>> changes_;
};

ModuleLog& module_log() {
  static auto* const instance = new ModuleLog;
  return *instance;
}

// Those that have replaced a tensor which they carried.
absl::flat_hash_set<ModuleId>& looping_modules() {
  static auto* const modules = new absl::flat_hash_set<ModuleId>;
  return *modules;
}

bool is_in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

}  // namespace

Origin origin_of_next_op() {
  const ThreadOrigin thread = thread_origin;
  if (!is_in_backward()) {
    const bool is_update = thread.is_in_optimizer && thread.module == kNoModule && !c10::GradMode::is_enabled();
    return {thread.module, is_update ? Pass::kUpdate : Pass::kForward};
  }
  const auto node = torch::autograd::get_current_node();
  if (thread.module != kNoModule || !node) return {thread.module, Pass::kBackward};
  // The node that stores a gradient has no number, and follows the one that computed it.
  thread_local std::pair<uint64_t, ModuleId> latest{UINT64_MAX, kNoModule};
  const uint64_t number = node->sequence_nr();
  if (number != UINT64_MAX && number != latest.first) latest = {number, module_log().find(number)};
  return {latest.second, Pass::kBackward};
}

bool is_accumulating_gradient() {
  if (!is_in_backward()) return false;
  const auto node = torch::autograd::get_current_node();
  return node && node->sequence_nr() == UINT64_MAX;
}

void when_backward_ends(const void* key, std::function<void()> action) {
  static auto* const latest_passes = new absl::flat_hash_map<const void*, int>;
  const int pass = torch::autograd::get_current_graph_task_id() + 1;
  if (std::exchange((*latest_passes)[key], pass) != pass)
    torch::autograd::Engine::get_default_engine().queue_callback(std::move(action));
}

void begin_top_level_call(ModuleId module) {
  static std::atomic<uint32_t> calls = 0;
  thread_origin.top_module = module;
  thread_origin.call = c10::GradMode::is_enabled() ? 0 : ++calls;
  thread_origin.is_loop = false;
}

bool gradients_may_follow() {
  return c10::GradMode::is_enabled() || (thread_origin.module != kNoModule && thread_origin.call == 0);
}

void LoopMark::stamp() {
  const ThreadOrigin& thread = thread_origin;
  *this = {};
  call_ = thread.call_without_gradients();
  module_ = thread.top_module;
}

void LoopMark::note_use() {
  if (call_ == 0) return;
  ThreadOrigin& thread = thread_origin;
  const uint32_t call = thread.call_without_gradients();
  if (call == 0 || call == call_ || thread.top_module != module_) return;
  is_carried_ = true;
  thread.is_loop = thread.is_loop || looping_modules().contains(module_);
}

void LoopMark::note_replaced() const {
  if (is_carried_) looping_modules().insert(module_);
}

bool LoopMark::is_in_loop() {
  const ThreadOrigin& thread = thread_origin;
  return thread.is_loop && thread.module != kNoModule && !c10::GradMode::is_enabled();
}

ModuleId current_module() { return thread_origin.module; }

void set_current_module(ModuleId module) {
  thread_origin.module = module;
  if (c10::GradMode::is_enabled() && !is_in_backward()) module_log().add(at::sequence_number::peek(), module);
}

void set_in_optimizer(bool is_in_optimizer) { thread_origin.is_in_optimizer = is_in_optimizer; }

}  // namespace remat::internal
