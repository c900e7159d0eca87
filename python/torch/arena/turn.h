// Threads take turns at the engines, with two locks.
//
//     turn     ===========================     one op, or one call from Python, at a time
//     books    =======           =========     the engines' state
//                     [ kernel  ]
//
// The books are open while a kernel runs, because it allocates and frees, and so may its worker threads. Nobody waits
// for either lock while holding Python's, since a kernel or a destructor may need that.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

namespace remat::internal {

class DeviceArena;
struct Value;

// A *context* is a stretch of a thread's work that keeps no pointer to what it allocates, once it has handed that over
// as a tensor or a storage. Each call of a custom op is one, and so is all that runs outside ops. This stands for none.
inline constexpr uint64_t kPointerIsOut = 0;
inline constexpr uint64_t kOutsideOps = 1;

struct ThreadState {
  bool has_turn = false;
  bool has_books = false;
  bool runs_custom_kernel = false;  // within a turn; its ops may use tensors that are not its arguments
  bool has_met_hidden_tensor = false;
  uint64_t context = kOutsideOps;
};
ThreadState& this_thread();
// Whether this thread runs remat's own code or a kernel, or is one of a kernel's workers.
bool is_within_remat();

// Holds the books alone. The engine may then be in the middle of another thread's op.
class Books {
 public:
  Books();
  Books(const Books&) = delete;
  Books& operator=(const Books&) = delete;
  ~Books();
};

// Holds both locks.
class Turn {
 public:
  // Throws if this thread is within a kernel.
  Turn();
  explicit Turn(std::try_to_lock_t /*only_if_free*/);
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn();

  explicit operator bool() const { return is_held_; }

 private:
  bool is_held_ = false;
};

// Within a turn, opens the books.
class KernelPhase {
 public:
  KernelPhase();
  KernelPhase(const KernelPhase&) = delete;
  KernelPhase& operator=(const KernelPhase&) = delete;
  ~KernelPhase();

  static bool is_on_any_thread();
};

// For the allocator and destructors, which may come at any time. The action gets the books, and is told whether it has
// a turn of its own as well. Without one, the engine may be in the middle of an op.
template <class Action>
auto with_books(Action action) {
  if (this_thread().has_books) return action(false);
  if (const Turn turn(std::try_to_lock); turn) return action(true);
  const Books books;
  return action(false);
}

// The same for an action that needs no turn.
template <class Action>
auto only_with_books(Action action) {
  std::optional<Books> books;
  if (!this_thread().has_books) books.emplace();
  return action();
}

// Lets Python's lock go meanwhile, if this thread has it.
void without_python(absl::FunctionRef<void()> wait);

// Both need the books. The value is released, and the object destroyed, at the end of a turn.
void release_later(DeviceArena& arena, Value* value);
void destroy_later(std::shared_ptr<const void> object);

// Makes fork() wait for a turn. In the child, `in_child` runs within it.
void take_turns_around_fork(void (*in_child)());

}  // namespace remat::internal
