#pragma once

#include <remat/remat.h>

#include <optional>

#include "common.h"

namespace examples {

// What the shared flags say.
struct Run {
  remat::Device device;
  std::string policy;
  std::string precision;  // bf16, fp32 or tf32
  uint64_t seed;
  std::optional<int64_t> batch;
  std::optional<double> lr;
  std::string weights;
  bool by_steps;  // --steps was given

  remat::DType input_dtype() const { return precision == "bf16" ? remat::kBFloat16 : remat::kFloat32; }
};

// What one program trains. Its constructor fills in the fields, with the model on the CPU; a dry run makes one too.
class Task {
 public:
  virtual ~Task() = default;

  // It must depend on the step alone, for a run to resume to the same bits. Autocast is set.
  virtual remat::Tensor loss(int64_t step) = 0;
  // Prints the result on held-out data, if any, unless stop_requested() comes first. Gradients are off.
  virtual void test() {}
  std::string title(const Run& run) const {
    return model_name + ", batch " + std::to_string(batch_size) + ", " + run.precision;
  }
  // One step of training. It returns the loss.
  remat::Tensor step(int64_t number) {
    remat::Tensor value = model->scoped([&] { return loss(number); });
    value.backward();
    if (largest_gradient_norm) remat::nn::utils::clip_grad_norm_(optimizer->parameters(), *largest_gradient_norm);
    optimizer->step();
    optimizer->zero_grad();
    return value;
  }

  std::string model_name;
  std::shared_ptr<remat::nn::Module> model;
  std::unique_ptr<remat::optim::Optimizer> optimizer;  // at its peak learning rate
  std::optional<double> largest_gradient_norm;
  int64_t warm_up_steps = 40;
  int64_t steps_per_decay = 250;  // the rate falls by a quarter over so many
  int64_t batch_size = 0;
  int64_t steps_per_epoch = 0;  // 0 if the data is endless
  int64_t endless_steps = 20;   // how many to run by default then
  std::string unit = "images";
  int64_t units_per_sample = 1;
  remat::Metadata settings;                 // whatever else decides the result
  std::function<DataDigest()> digest_data;  // null without files; it reads them, so only a checkpoint calls it
};

using MakeTask = std::function<std::unique_ptr<Task>(const Run&)>;

}  // namespace examples
