// Threads take turns at the engines, with two locks.
//
//     turn     ===========================     one op, or one call from Python, at a time
//     books    =======           =========     the engines' state
//                     [ kernel  ]
//
// The books are open while a kernel runs, because it allocates and frees, and so may its worker threads. Nobody waits
// for either lock while holding Python's, since a kernel or a destructor may need that.
#pragma once

#include <memory>
#include <mutex>

namespace remat::internal {

class DeviceArena;
struct Value;

struct ThreadState {
  bool has_turn = false;
  bool has_books = false;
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

// Both need the books. The value is released, and the object destroyed, at the end of a turn.
void release_later(DeviceArena& arena, Value* value);
void destroy_later(std::shared_ptr<const void> object);

// Makes fork() wait for a turn. In the child, `in_child` runs within it.
void take_turns_around_fork(void (*in_child)());

}  // namespace remat::internal
