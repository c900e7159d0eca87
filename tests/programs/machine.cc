#include "programs/machine.h"

#include <remat/base/check.h>
#include <remat/base/hash.h>
#include <remat/runtime/tensor/tensor_impl.h>

#include <algorithm>
#include <map>

namespace remat::testing {

using internal::concat;

Machine::Machine(Device device) : device_(device) {
  for (const Dims& sizes : {Dims{4, 4, 3, 3}, Dims{4, 4}, Dims{4}, Dims{4}}) {
    parameters_.push_back((randn(sizes) / 2).to(device).requires_grad_());
  }
  running_ = {zeros(4).to(device), ones(4).to(device)};
  optimizers_.push_back(std::make_unique<optim::SGD>(parameters_, optim::SGDOptions{.lr = 0.05, .momentum = 0.9}));
  optimizers_.push_back(std::make_unique<optim::Adam>(parameters_, optim::AdamOptions{.weight_decay = 0.1}));
  optimizers_.push_back(std::make_unique<optim::AdamW>(parameters_));
  make_first_tensors();
}

void Machine::make_first_tensors() {
  keep(randn({2, 4, 4, 4}).to(device_));
  keep(randn({2, 4, 8, 8}, {.device = device_}) * parameters_[2].view({4, 1, 1}));
}

bool Machine::ends_any_plan(const Instruction& instruction) { return kinds()[instruction.kind].ends_any_plan; }

void Machine::begin_round(size_t budget) {
  tensors_.clear();
  optimizers_[0]->zero_grad();
  Context::of(device_)->engine().fail_placement(0);
  if (device_.is_remat() && stats(device_).budget_bytes != budget) set_budget(device_, budget);
  wait_for_plan(device_);
  make_first_tensors();
  // Larger tensors than usual, since a plan leaves the small ones alone.
  keep(randn({4, 4, 8, 8}, {.device = device_}) * parameters_[3].view({4, 1, 1}));
}

const std::vector<Machine::Kind>& Machine::kinds() {
  static const std::vector<Kind> all = [] {
    std::vector<Kind> joined = op_kinds();
    for (const Kind& kind : control_kinds()) joined.push_back(kind);
    for (const Kind& kind : loop_kinds()) joined.emplace_back(kind).use = Use::kLoops;
    return joined;
  }();
  return all;
}

const std::vector<size_t>& Machine::weighted_kinds(Use use) {
  static const std::map<Use, std::vector<size_t>> weighted = [] {
    std::map<Use, std::vector<size_t>> all;
    for (size_t index = 0; index < kinds().size(); ++index) {
      const Kind& kind = kinds()[index];
      const auto add_to = [&](std::vector<size_t>& list) { list.insert(list.end(), kind.weight, index); };
      add_to(all[kind.use]);
      if (kind.use == Use::kBoth) add_to(all[Use::kStraightPrograms]);
    }
    return all;
  }();
  return weighted.at(use);
}

std::string Machine::run(const Instruction& instruction) {
  current_ = instruction;
  choices_made_ = 0;
  description_ = kinds()[instruction.kind].name;
  seen_.clear();
  const uint32_t mode = instruction.choices.back() % 16;
  if (mode < 3) description_ += mode == 0 ? " [no grad]" : mode == 1 ? " [autocast]" : " [tf32]";
  const AutoGradMode grad_mode(mode != 0);
  const AutocastGuard autocast(mode == 1);
  set_allow_tf32(mode == 2);
  try {
    kinds()[instruction.kind].run(*this);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    description_ += concat(" -> error: ", error.what());
    return error.what();
  }
  return seen_;
}

void Machine::recover_from(const Instruction& instruction) {
  const Kind::Recovery recovery = kinds()[instruction.kind].recovery;
  if (recovery == Kind::Recovery::kRunningStatistics) reset_running_statistics();
  if (recovery != Kind::Recovery::kGradients) return;
  // A failed backward may have added to some gradients in place, which their views then show.
  for (const Tensor& parameter : parameters_) {
    if (!parameter.grad().defined()) continue;
    std::erase_if(tensors_, [&](const auto& entry) {
      return &internal::storage_of(entry.second) == &internal::storage_of(parameter.grad());
    });
  }
  optimizers_[0]->zero_grad();
  for (auto& entry : tensors_) entry.second = entry.second.detach();
}

void Machine::reset_running_statistics() {
  clear_budget(device_);
  running_ = {zeros(4).to(device_), ones(4).to(device_)};
}

std::vector<std::string> Machine::read_everything() const {
  std::vector<std::string> all;
  for (const auto& [name, tensor] : tensors_)
    all.push_back(concat("t", name, " = ", bits(tensor), ", grad ", bits(tensor.grad())));
  for (const Tensor& tensor : parameters_)
    all.push_back(concat("a parameter = ", bits(tensor), ", grad ", bits(tensor.grad())));
  for (const Tensors& tensors : {running_, averages_, caches_, collected_, {buffer_, centre_, large_weight_}}) {
    for (const Tensor& tensor : tensors) all.push_back("a lasting tensor = " + bits(tensor));
  }
  return all;
}

uint32_t Machine::choose(uint32_t count) {
  const size_t turn = choices_made_++;
  return static_cast<uint32_t>(internal::mix(current_.choices.at(turn % 3), turn) % count);
}

Tensor Machine::pick(const std::function<bool(const Tensor&)>& suits) {
  std::vector<std::pair<int, Tensor>> suitable;
  std::copy_if(tensors_.rbegin(), tensors_.rend(), std::back_inserter(suitable),
               [&](const auto& entry) { return !suits || suits(entry.second); });
  internal::require(!suitable.empty(), "no tensor suits");
  const auto count = static_cast<uint32_t>(suitable.size());
  const auto& [name, tensor] = suitable[choose(choose(2) == 0 ? count : std::min(count, 2U))];
  description_ += concat(" t", name);
  return tensor;
}

Tensor Machine::pick_floating() { return pick(&Tensor::is_floating_point); }

Tensor Machine::pick_image() {
  return pick([](const Tensor& t) { return t.is_floating_point() && t.dim() == 4 && t.size(1) == 4; });
}

Tensor Machine::pick_beside(const Tensor& other) {
  return pick([&](const Tensor& t) { return internal::broadcast_sizes(t.sizes(), other.sizes()) == other.sizes(); });
}

Tensor Machine::pick_target() {
  if (choose(8) != 0) return pick_floating();
  description_ += " parameter";
  return parameters_[choose(4)].detach();
}

Dims Machine::pick_shape() {
  static const std::vector<Dims> shapes{{2, 4, 4, 4}, {2, 4, 8, 8}, {3, 4, 5, 4}, {4, 4}, {96, 4}, {4}, {}, {0, 4}};
  return shapes[choose(static_cast<uint32_t>(shapes.size()))];
}

int64_t Machine::pick_dim(const Tensor& tensor) {
  return choose(static_cast<uint32_t>(std::max<int64_t>(tensor.dim(), 1)));
}

void Machine::keep(const Tensor& tensor) {
  constexpr int64_t kLargest = 4096;
  if (tensor.numel() > kLargest) return;
  description_ += concat(" -> t", next_name_, " ", tensor.dtype(), tensor.sizes());
  tensors_.emplace_back(next_name_++, tensor);
}

Tensor Machine::normalize(const Tensor& input, const Tensor& residual, bool relu) {
  const bool training = choose(4) != 0;
  return relu ? batch_norm_add_relu(input, residual, parameters_[2], parameters_[3], running_[0], running_[1], training)
              : batch_norm(input, parameters_[2], parameters_[3], running_[0], running_[1], training);
}

}  // namespace remat::testing
