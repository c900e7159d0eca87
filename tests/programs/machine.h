#pragma once

#include "programs/random_program.h"

namespace remat::testing {

// Where an instruction may appear. A loop leaves out those that meddle with the device.
enum class Use { kStraightPrograms, kLoops, kBoth };

// The state that a random program works on, and the instructions that it can hold.
class Machine {
 public:
  explicit Machine(Device device);

  // Each kind appears as often as it should be drawn. Those for straight programs include those for both.
  static const std::vector<size_t>& weighted_kinds(Use use);

  static bool ends_any_plan(const Instruction& instruction);

  // Drops all tensors and gradients, as a training loop does between steps, and sets the budget.
  void begin_round(size_t budget);
  // Makes the tensors that the loop carries.
  void begin_loop(size_t caches);
  // Drops all the others.
  void end_iteration();
  // Returns what the program can see of the instruction: what it read, or that it was a mistake.
  std::string run(const Instruction& instruction);
  // The last instruction that ran, as text.
  const std::string& description() const { return description_; }
  // Forgets what an instruction of several ops may have left half done when memory ran out.
  void recover_from(const Instruction& instruction);
  std::vector<std::string> read_everything() const;

 private:
  struct Kind;
  static const std::vector<Kind>& kinds();
  static std::vector<Kind> op_kinds();
  static std::vector<Kind> control_kinds();
  static std::vector<Kind> loop_kinds();

  void make_first_tensors();
  uint32_t choose(uint32_t count);
  // Mostly a recent tensor that passes the test, so that chains grow long. Throws Error if there is none.
  Tensor pick(const std::function<bool(const Tensor&)>& suits = {});
  Tensor pick_floating();
  Tensor pick_image();
  Tensor pick_beside(const Tensor& other);
  Tensor pick_target();
  Tensor& pick_carried();
  Dims pick_shape();
  int64_t pick_dim(const Tensor& tensor);
  void keep(const Tensor& tensor);
  Tensor normalize(const Tensor& input, const Tensor& residual, bool relu);
  void reset_running_statistics();

  Device device_;
  Tensors parameters_;
  Tensors running_;
  std::vector<std::unique_ptr<optim::Optimizer>> optimizers_;
  std::vector<std::pair<int, Tensor>> tensors_;
  int next_name_ = 0;
  int first_temporary_ = 0;
  int64_t iteration_ = 0;
  Tensors averages_;  // one for each parameter
  Tensors caches_;
  Tensors collected_;
  Tensor buffer_;
  Tensor centre_;
  Tensor large_weight_;  // made when first needed, since it would hide small retained inputs
  Tensor large_momentum_;
  Instruction current_{};
  size_t choices_made_ = 0;
  std::string description_;
  std::string seen_;
};

struct Machine::Kind {
  enum class Recovery { kNone, kGradients, kRunningStatistics };

  const char* name;
  int weight;
  void (*run)(Machine& m);
  Recovery recovery = Recovery::kNone;
  bool ends_any_plan = false;
  Use use = Use::kBoth;
};

}  // namespace remat::testing
