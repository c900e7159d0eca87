// Computes deferred values in parts (runtime/engine/engine_deferred.cc).
//
// Each deferred op has a split of its own. To run one part of it takes some range of each deferred operand's storage,
// which is some parts of the op that makes that one, and so on back to values that exist. Since ranges of storages are
// all that pass between ops, the views and slices between them need no rules.
//
// A reader of columns needs a little of every such range, and so *sweeps*: it computes all of its operand for each of
// its own parts. Sweeps within sweeps multiply. So an op that can also go by columns may be split *across* for it.
//
// Elementwise ops need no parts of their own where they can be fused: one kernel computes whatever view a reader wants,
// from the results of the other ops behind them.
//
// A *program* is all of that laid out beforehand, as a list of instructions on buffers. So its workspace is known, each
// buffer is freed after its last use, and to the engine it is one call.
#pragma once

#include <remat/runtime/engine/value.h>
#include <remat/runtime/parts/split.h>

#include <memory>
#include <span>

namespace remat::internal {

// One kernel of elementwise ops. The layer above adds what it computes (runtime/fusion/fused_part.h).
struct FusedPart {
  struct Load {
    Value* value;  // it holds only while the program is laid out
    View view;
    size_t item_bytes;
  };

  virtual ~FusedPart() = default;

  std::vector<Load> loads;
  uint64_t signature = 0;
};

// A front end adds what it takes to run a part.
struct SplitOp {
  using MayLoad = absl::FunctionRef<bool(std::span<const FusedPart::Load>)>;

  static constexpr size_t kNoInput = SIZE_MAX;
  // The program is laid out by recursion.
  static constexpr uint32_t kDeepest = 256;
  // A product reads all of its other operand for each part, and with fewer rows that would bound a GPU.
  static constexpr int64_t kLeastProductRows = 512;

  virtual ~SplitOp() = default;

  // Notes which operands are deferred. False if one of those is read as another type than it was made.
  bool read(std::span<Value* const> values);
  bool reads_deferred() const { return depth > 1; }
  // A copy of the op with another split. Null unless its parts give the whole's bits.
  virtual std::shared_ptr<const SplitOp> with_split(const Split& /*other*/) const { return nullptr; }
  virtual bool fuses() const { return false; }
  // For an op that fuses: the longest chain that gives this view of its result, and has such loads. Null if none does.
  virtual std::unique_ptr<FusedPart> fuse(Value& /*result*/, const View& /*view*/, MayLoad /*may_load*/) const {
    return nullptr;
  }

  const char* name = "";
  uint64_t signature = 0;
  double cost_ns = 0;  // of all parts
  Split split;
  Split unsplit;               // with all of its axes, none of them joined
  std::vector<size_t> inputs;  // by operand, its position among the recipe's; the op itself keeps one that has none
  std::vector<size_t> result_bytes;  // of their storages
  size_t workspace_bytes = 0;        // of one part
  int64_t least_step = 0;            // for the kernel to be quick
  size_t part_alignment = 1;         // of each part of a result, in bytes
  CallParts traced{};
  bool is_blank = false;    // it has no operands, and its result reads as zeros
  bool overwrites = false;  // it does not read the operand that it writes
  bool minds_alignment = false;
  bool checks_indices = false;  // so it may raise an error that only running it finds
  bool takes_outputs = false;   // it writes its results where it is told to, and does not allocate them
  bool stays_deferred = false;
  double operands_ns = 0;  // to compute those that are deferred
  uint32_t depth = 1;      // the longest chain of deferred ops that it ends
};

// Among the outputs of the value's recipe.
size_t result_index(const Value& value);

// The task of a deferred recipe.
class DeferredTask final : public Task {
 public:
  explicit DeferredTask(std::shared_ptr<const SplitOp> op) : op_(std::move(op)) {}
  static const std::shared_ptr<const SplitOp>& op_of(const Value& deferred) {
    return static_cast<const DeferredTask&>(*deferred.producer->task).op_;
  }
  void run(const Placement& placement) override;

 private:
  std::shared_ptr<const SplitOp> op_;
};

struct Program {
  struct Place {
    enum class Kind : uint8_t { kInput, kOutput, kBuffer, kOwn };

    Kind kind;
    size_t index;
    View view;
  };
  struct Instruction {
    enum class Kind : uint8_t {
      kAllocate,  // `to` is all of a new buffer
      kZero,
      kCopy,
      kFused,  // `from` has its loads
      kRun,    // each of `to` is all of a new buffer, or in an output; there are none for an op that writes in place
    };

    Kind kind;
    size_t item_bytes = 0;
    const SplitOp* op = nullptr;
    size_t part = 0;
    std::shared_ptr<const FusedPart> fused{};
    std::vector<Place> from{};
    std::vector<Place> to{};
    std::vector<size_t> frees{};  // the buffers that nothing uses after it
  };

  std::vector<Value*> inputs;  // hold only until the call is made
  std::shared_ptr<const SplitOp> root;
  std::vector<size_t> results;  // by output, which of the root's it is
  std::vector<std::shared_ptr<const SplitOp>> ops;
  std::vector<Instruction> instructions;
  std::vector<size_t> buffer_bytes;
  size_t workspace_bytes = 0;
  double cost_ns = 0;
  uint64_t signature = 0;
};

// The values are outputs of one deferred recipe, and become the program's. Unless it `keeps` them, it only runs their
// op. It gives nothing if the program would be too long, as when sweeps nest deeply. Parts across take at most
// `across_bytes`.
std::optional<Program> make_program(std::span<Value* const> values, bool keeps = true, size_t across_bytes = 0);

}  // namespace remat::internal
