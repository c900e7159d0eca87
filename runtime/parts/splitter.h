// Decides which results stay deferred and how their ops are cut, and has them computed. Both front ends use it, and so
// does the replay of a trace. Each says only which of its ops have axes, and how to run a program.
#pragma once

#include <remat/runtime/engine/engine.h>
#include <remat/runtime/parts/program.h>

#include <atomic>

namespace remat::internal {

class Splitter {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    // The call lacks its task.
    virtual Values execute_program(Call call, Program program) = 0;
    // Whoever holds the deferred value takes the computed one instead.
    virtual void hand_over(Value* deferred, Value* computed) = 0;
  };

  // From the cheapest. The later ones cost a run of the op, or of what makes its operands, for each part.
  enum class Way : uint8_t { kInOrder, kTrueShape, kSweeps };
  enum class Outcome : uint8_t {
    kSplit,
    kWhole,    // the op has no need of parts, or cannot have any
    kNoSplit,  // none gives the same bits within the limits
  };
  using GivesTheSameBits = absl::FunctionRef<bool(const Split&)>;

  // With more, launching them would take longer than their work.
  static constexpr uint32_t kEnoughParts = 2048;

  Splitter(Engine& engine, Owner& owner) : engine_(engine), owner_(owner) {}

  // A result larger than this is in the way: the backward pass of a simple op holds three of its size, and there must
  // be room for others. These two need no lock, and are as note_room() last found them.
  size_t large_bytes() const { return large_bytes_.load(std::memory_order_relaxed); }
  // Only a result larger than this may stay deferred.
  size_t least_bytes() const { return least_bytes_.load(std::memory_order_relaxed); }
  void note_room();
  // With room to spare, none may.
  bool may_defer(size_t bytes);
  // For tests: all that is larger is deferred, whatever the room.
  void defer_above(std::optional<size_t> bytes);

  // Whether anyone wants each call's `parts`. It needs no lock.
  bool is_traced() const { return traces_.load(std::memory_order_relaxed) > 0; }
  void count_traces(int more) { traces_ += more; }

  // The op has read() its inputs, and its split has all of its axes. With kSplit, it has the chosen ones.
  Outcome choose_split(SplitOp& op, std::span<Value* const> inputs, Way way, bool is_allowed_to_defer,
                       GivesTheSameBits gives_the_same_bits);
  // Tries the ways in turn, and between them computes the operands that fit. `choose` describes the op anew each time,
  // and calls choose_split().
  bool find_split(absl::FunctionRef<Outcome(Way)> choose, absl::FunctionRef<std::vector<Value*>()> operands);
  // The caller owns the outputs. Unless the op stays deferred, it gives them a holder and then calls compute().
  Values defer(const std::shared_ptr<const SplitOp>& op, std::span<Value* const> inputs);
  // They are outputs of one deferred recipe.
  void compute(std::span<Value* const> values);
  // As Engine::replace, and for the holder too.
  void replace(Value* deferred, Value* computed);
  // For an op that cannot go in parts; OutOfMemory then says so.
  void compute_for(const char* op, Value* value, absl::FunctionRef<std::string()> shape);
  // The smallest of those that are deferred, if that leaves room for the parts that compute it.
  bool try_to_compute_one(std::span<Value* const> values);

 private:
  bool should_stay_deferred(const SplitOp& op);
  // Of the room, if that deferred value had been `written`.
  size_t bytes_read(std::span<Value* const> values, const Value* written = nullptr) const;
  size_t room_beside(std::span<Value* const> values) const;
  bool try_to_compute(Value* value);
  Value* input_worth_writing(std::span<Value* const> values) const;
  SplitLimits limits(const SplitOp& op, std::span<Value* const> inputs, Way way) const;
  std::optional<Program> quickest_program(std::span<Value* const> values, bool keeps) const;
  Values execute_program(std::span<Value* const> values, bool keeps);
  Values execute_program_or_each_op(std::span<Value* const> values);

  Engine& engine_;
  Owner& owner_;
  std::optional<size_t> forced_bytes_;
  std::atomic<size_t> large_bytes_ = 0;
  std::atomic<size_t> least_bytes_ = 0;
  std::atomic<int> traces_ = 0;
};

// In its scope, no result on this thread stays deferred.
class ComputeAtOnce {
 public:
  ComputeAtOnce();
  ComputeAtOnce(const ComputeAtOnce&) = delete;
  ComputeAtOnce& operator=(const ComputeAtOnce&) = delete;
  ~ComputeAtOnce();

  static bool is_in_force();

 private:
  bool before_;
};

// What a trace keeps of a split that has all of its axes. The bits stand for its operands.
CallParts parts_for_trace(const Split& whole, int64_t least_step);
// The same for an op that goes through all of its operands in order.
CallParts all_in_parts(size_t operand_count);

}  // namespace remat::internal
