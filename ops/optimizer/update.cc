#include <remat/ops/optimizer/update.h>

#include <remat/ops/common.h>
#include <remat/ops/kernel/launch.h>

namespace remat::internal {
namespace {

// A rule turns a step's number into two constants, and updates one element with them.
using StepConstants = Array<float, 2>;

struct Sgd {
  static constexpr const char* kName = "sgd";
  SgdRule rule;

  // The first step starts the momentum as the gradient itself.
  StepConstants constants(int64_t step) const {
    return {{step == 1 ? 0 : rule.momentum, step == 1 ? 1 : 1 - rule.dampening}};
  }

  REMAT_KERNEL void operator()(StepConstants step, float& weight, float grad, float& momentum,
                               float& /*unused*/) const {
    if (rule.weight_decay != 0) grad += rule.weight_decay * weight;
    if (rule.momentum != 0) {
      momentum = step[0] * momentum + step[1] * grad;
      grad = rule.nesterov ? grad + rule.momentum * momentum : momentum;
    }
    weight -= rule.lr * grad;
  }
};

struct Adam {
  static constexpr const char* kName = "adam";
  AdamRule rule;
  float rate1 = static_cast<float>(1 - rule.beta1);
  float beta2 = static_cast<float>(rule.beta2);
  float rate2 = static_cast<float>(1 - rule.beta2);
  float eps = static_cast<float>(rule.eps);
  float coupled_decay = static_cast<float>(rule.decoupled ? 0 : rule.weight_decay);
  float shrink = static_cast<float>(rule.decoupled ? 1 - rule.lr * rule.weight_decay : 1);

  StepConstants constants(int64_t step) const {
    return {{static_cast<float>(rule.lr / (1 - std::pow(rule.beta1, step))),
             static_cast<float>(std::sqrt(1 - std::pow(rule.beta2, step)))}};
  }

  REMAT_KERNEL void operator()(StepConstants step, float& weight, float grad, float& mean, float& square) const {
    if (coupled_decay != 0) grad += coupled_decay * weight;
    mean += rate1 * (grad - mean);
    square = beta2 * square + rate2 * grad * grad;
    weight = weight * shrink - step[0] * mean / (sqrtf(square) / step[1] + eps);
  }
};

// Many tensors for each launch: the table travels as the kernel's argument, which may be up to 4 KiB.
template <class Rule>
struct UpdateKernel {
  static constexpr int kMostTensors = 64;
  static constexpr int64_t kChunk = 256;

  struct Entry {
    float* weight;
    const float* grad;
    float* first;
    float* second;
    int64_t count;
    int64_t first_chunk;
    StepConstants step;
  };

  Rule rule;
  int size = 0;
  Array<Entry, kMostTensors> entries{};

  REMAT_KERNEL void operator()(int64_t chunk) const {
    int low = 0;
    for (int width = kMostTensors / 2; width > 0; width /= 2) {
      if (low + width < size && entries[low + width].first_chunk <= chunk) low += width;
    }
    const Entry entry = entries[low];
    const int64_t begin = (chunk - entry.first_chunk) * kChunk;
    const int64_t end = lesser(begin + kChunk, entry.count);
    const auto address = [](const float* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
    constexpr int kWidth = kPackWidth<float>;
    if (end - begin < kChunk ||
        (address(entry.weight) | address(entry.grad) | address(entry.first) | address(entry.second)) % 16 != 0) {
      for (int64_t i = begin + Team::lane(); i < end; i += Team::size()) update<1>(entry, i);
    } else {
      for (int64_t i = Team::lane(); i < kChunk / kWidth; i += Team::size()) update<kWidth>(entry, begin + i * kWidth);
    }
  }

  template <int N>
  REMAT_KERNEL void update(const Entry& entry, int64_t at) const {
    Floats<N> weight = load_floats<N>(entry.weight + at);
    const Floats<N> grad = load_floats<N>(entry.grad + at);
    Floats<N> first = entry.first != nullptr ? load_floats<N>(entry.first + at) : Floats<N>{};
    Floats<N> second = entry.second != nullptr ? load_floats<N>(entry.second + at) : Floats<N>{};
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) rule(entry.step, weight[i], grad[i], first[i], second[i]);
    store_floats(entry.weight + at, weight);
    if (entry.first != nullptr) store_floats(entry.first + at, first);
    if (entry.second != nullptr) store_floats(entry.second + at, second);
  }
};

// Its inputs are the gradients; its state is the parameter and two moments for each.
template <class Rule>
class Update final : public Op {
 public:
  Update(std::vector<Rule> rules, std::span<const UpdateItem> items) : rules_(std::move(rules)) {
    for (const UpdateItem& item : items) {
      steps_.push_back(item.step);
      rule_of_.push_back(item.rule);
    }
  }
  const char* name() const override { return Rule::kName; }
  Specs outputs(std::span<const Spec> /*inputs*/) const override { return {}; }

  void run(const Launch& launch) const override {
    using Kernel = UpdateKernel<Rule>;
    for (size_t i = 0; i < steps_.size();) {
      const size_t rule = rule_of_[i];
      Kernel kernel{rules_[rule]};
      int64_t chunks = 0;
      for (; i < steps_.size() && rule_of_[i] == rule && kernel.size < Kernel::kMostTensors; ++i) {
        const std::span<const Operand> state = launch.state.subspan(3 * i, 3);
        kernel.entries[kernel.size++] = {state[0].as<float>(),
                                         launch.inputs[i].as<float>(),
                                         state[1].as<float>(),
                                         state[2].as<float>(),
                                         state[0]->numel(),
                                         chunks,
                                         kernel.rule.constants(steps_[i])};
        chunks += ceil_div(state[0]->numel(), Kernel::kChunk);
      }
      for_each_row(launch, chunks, Kernel::kChunk, kernel);
    }
  }

 private:
  std::vector<Rule> rules_;
  std::vector<int64_t> steps_;
  std::vector<size_t> rule_of_;
};

template <class Rule, class Settings>
void update(std::span<const UpdateItem> items, std::span<const Settings> settings) {
  if (items.empty()) return;
  std::vector<Rule> rules;
  for (const Settings& each : settings) rules.push_back(Rule{each});
  Tensors grads;
  Tensors state;
  for (const UpdateItem& item : items) {
    grads.push_back(item.grad);
    state.insert(state.end(), {item.parameter, item.first_moment, item.second_moment});
  }
  execute(std::make_shared<Update<Rule>>(std::move(rules), items), grads, state);
}

}  // namespace

void sgd_update(std::span<const UpdateItem> items, std::span<const SgdRule> rules) { update<Sgd>(items, rules); }
void adam_update(std::span<const UpdateItem> items, std::span<const AdamRule> rules) { update<Adam>(items, rules); }

}  // namespace remat::internal
