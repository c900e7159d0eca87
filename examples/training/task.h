#pragma once

#include <remat/distributed.h>
#include <remat/remat.h>

#include <algorithm>
#include <optional>

#include "common.h"
#include "flag_values.h"

namespace examples {

namespace dist = remat::distributed;

// What the shared flags say.
struct Run {
  remat::Device device;
  std::string policy;
  std::string precision;  // bf16, fp16, fp32 or tf32
  uint64_t seed;
  std::optional<int64_t> batch;
  std::optional<double> lr;
  std::string weights;
  bool by_steps;  // --steps was given
  size_t host_budget = 0;
  bool shards_optimizer = false;
  Share share{};  // this rank's, of the data

  remat::DType input_dtype() const { return dtype_of(precision); }
  // The first samples of this rank's batches, when the ranks take turns at those from `begin` to `end`.
  std::vector<int64_t> own_batches(int64_t begin, int64_t end, int64_t batch_size) const;
  // `wanted`, or less if the ranks have too few samples for that.
  int64_t batch_within(int64_t samples, int64_t wanted) const {
    return std::clamp<int64_t>(samples / share.ranks, 1, wanted);
  }
};

// What one program trains. Its constructor fills in the fields; a dry run makes one too. The model may be on the CPU
// still.
class Task {
 public:
  virtual ~Task() = default;

  // It must depend on the step alone, for a run to resume to the same bits. Autocast is set.
  virtual remat::Tensor loss(int64_t /*step*/) { fail("a task must override loss() or for_each_loss()"); }
  // The same for a step of several batches, whose losses add up.
  virtual void for_each_loss(int64_t step, const std::function<void(const remat::Tensor&)>& use) {
    use(model->scoped([&] { return loss(step); }));
  }
  // Prints the result on held-out data, if any, unless stop_requested() comes first. Gradients are off. All ranks run
  // it.
  virtual void test() {}
  // Prints something that the trained model makes, if the flags ask for it. Gradients are off.
  virtual void show_sample() {}
  virtual double seconds_waited_for_data() const { return 0; }
  virtual void save(const std::string& path) const { remat::save(model, path); }
  std::string title(const Run& run) const {
    return model_name + ", batch " + std::to_string(batch_size) + ", " + run.precision;
  }
  // Puts the model on the run's device, and joins it to the other ranks' copies.
  void prepare(const Run& run);
  // One step of training. It returns this rank's loss.
  remat::Tensor step(int64_t number, remat::amp::GradScaler& scaler);

  std::string model_name;
  std::shared_ptr<remat::nn::Module> model;
  std::unique_ptr<remat::optim::Optimizer> optimizer;  // at its peak learning rate
  std::optional<double> largest_gradient_norm;
  int64_t warm_up_steps = 40;
  int64_t steps_per_decay = 250;  // the rate falls by a quarter over so many
  int64_t batch_size = 0;         // of one rank
  int64_t batches_per_step = 1;
  int64_t steps_per_epoch = 0;  // 0 if the data is endless
  int64_t endless_steps = 20;   // how many to run by default then
  std::string unit = "images";
  int64_t units_per_sample = 1;
  bool checkpoints_trained_only = false;
  remat::Metadata settings;                 // whatever else decides the result
  std::function<DataDigest()> digest_data;  // null without files; it reads them, so only a checkpoint calls it

 private:
  std::optional<dist::GradientAverager> averager_;
};

using MakeTask = std::function<std::unique_ptr<Task>(const Run&)>;

}  // namespace examples
