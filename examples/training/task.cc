#include "training/task.h"

namespace examples {

std::vector<int64_t> Run::own_batches(int64_t begin, int64_t end, int64_t batch_size) const {
  std::vector<int64_t> firsts;
  for (int64_t first = begin + share.rank * batch_size; first < end; first += share.ranks * batch_size)
    firsts.push_back(first);
  return firsts;
}

void Task::prepare(const Run& run) {
  model->to(run.device);
  averager_.emplace(*model);
  if (run.shards_optimizer) dist::shard_state(*optimizer);
}

remat::Tensor Task::step(int64_t number, remat::amp::GradScaler& scaler) {
  remat::Tensor value;
  int64_t batches_left = batches_per_step;
  for_each_loss(number, [&](const remat::Tensor& part) {
    std::optional<dist::GradientAverager::NoSync> only_adds;
    if (--batches_left > 0) only_adds.emplace(averager_.value());
    scaler.scale(part).backward();
    value = value.defined() ? value.detach() + part.detach() : part;
  });
  scaler.unscale_(*optimizer);
  if (largest_gradient_norm) remat::nn::utils::clip_grad_norm_(optimizer->parameters(), *largest_gradient_norm);
  scaler.step(*optimizer);
  scaler.update();
  optimizer->zero_grad();
  return value;
}

}  // namespace examples
