#include <remat/python/torch/arena/turn.h>

#include <remat/base/check.h>
#include <remat/python/torch/arena/device_arena.h>

#include <ATen/Parallel.h>
#include <Python.h>
#include <pthread.h>

#include <atomic>
#include <vector>

namespace remat::internal {
namespace {

struct Locks {
  std::mutex turn;
  std::mutex books;
  std::atomic<bool> is_in_kernel = false;
  std::vector<std::pair<DeviceArena*, Value*>> to_release;
  std::vector<std::shared_ptr<const void>> to_destroy;
  void (*in_child)() = nullptr;
};

// Never destroyed: tensors are freed until the process ends.
Locks& locks() {
  static auto* const instance = new Locks;
  return *instance;
}

void lock_without_python(std::mutex& mutex) {
  if (!mutex.try_lock()) without_python([&] { mutex.lock(); });
}

void take_books() {
  lock_without_python(locks().books);
  this_thread().has_books = true;
}

void leave_books() {
  this_thread().has_books = false;
  locks().books.unlock();
}

void release_what_waits() {
  std::vector<std::pair<DeviceArena*, Value*>>& waiting = locks().to_release;
  for (size_t next = 0; next < waiting.size(); ++next) {  // a release may add to them
    const auto [arena, value] = waiting[next];
    arena->engine().release(value);
  }
  waiting.clear();
}

void begin_turn() {
  this_thread().has_turn = true;
  take_books();
  release_what_waits();
}

void end_turn() {
  release_what_waits();
  const std::vector<std::shared_ptr<const void>> dying = std::exchange(locks().to_destroy, {});
  leave_books();
  this_thread().has_turn = false;
  locks().turn.unlock();
}

}  // namespace

void without_python(absl::FunctionRef<void()> wait) {
  PyThreadState* python = Py_IsInitialized() != 0 && PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr;
  wait();
  if (python != nullptr) PyEval_RestoreThread(python);
}

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

bool is_within_remat() {
  const ThreadState& thread = this_thread();
  return thread.has_turn || thread.has_books || (KernelPhase::is_on_any_thread() && at::in_parallel_region());
}

Books::Books() { take_books(); }

Books::~Books() { leave_books(); }

Turn::Turn() : is_held_(true) {
  require(!this_thread().has_turn, "remat: a kernel used a tensor that is not one of its arguments, or called remat");
  lock_without_python(locks().turn);
  begin_turn();
}

Turn::Turn(std::try_to_lock_t /*only_if_free*/)
    : is_held_(!this_thread().has_turn && !this_thread().has_books && locks().turn.try_lock()) {
  if (is_held_) begin_turn();
}

Turn::~Turn() {
  if (is_held_) end_turn();
}

KernelPhase::KernelPhase() {
  locks().is_in_kernel.store(true, std::memory_order_relaxed);
  leave_books();
}

KernelPhase::~KernelPhase() {
  take_books();
  locks().is_in_kernel.store(false, std::memory_order_relaxed);
}

bool KernelPhase::is_on_any_thread() { return locks().is_in_kernel.load(std::memory_order_relaxed); }

void release_later(DeviceArena& arena, Value* value) { locks().to_release.emplace_back(&arena, value); }

void destroy_later(std::shared_ptr<const void> object) { locks().to_destroy.push_back(std::move(object)); }

// A kernel may itself fork, to run a compiler. Its child then only calls exec.
void take_turns_around_fork(void (*in_child)()) {
  thread_local bool forks_within_turn = false;
  locks().in_child = in_child;
  pthread_atfork(
      [] {
        forks_within_turn = this_thread().has_turn;
        if (forks_within_turn) return;
        lock_without_python(locks().turn);
        lock_without_python(locks().books);
      },
      [] {
        if (forks_within_turn) return;
        locks().books.unlock();
        locks().turn.unlock();
      },
      [] {
        if (forks_within_turn) return;
        locks().in_child();
        locks().books.unlock();
        locks().turn.unlock();
      });
}

}  // namespace remat::internal
