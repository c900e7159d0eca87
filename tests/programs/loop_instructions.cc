// What the loops of real programs do with the tensors that they carry from one iteration to the next.
#include <remat/base/check.h>

#include "programs/machine.h"

namespace remat::testing {
namespace {

constexpr int64_t kCacheWidth = 16;

// `weights` are shaped as the machine's parameters.
Tensor through_layers(Tensor x, const Tensors& weights, uint32_t layers) {
  for (; layers > 0; --layers) x = linear(x, weights[1], weights[3]).tanh();
  return x;
}

}  // namespace

void Machine::begin_loop(size_t caches) {
  for (const Dims& sizes : {Dims{256}, Dims{256}, Dims{256}, Dims{2, 4, 8, 8}, Dims{4, 4}})
    keep(zeros(sizes, {.device = device_}));
  keep(randn({96, 4}).to(device_));
  first_temporary_ = next_name_;
  for (const Tensor& parameter : parameters_) averages_.push_back(zeros_like(parameter));
  caches_.resize(caches);
  for (Tensor& cache : caches_) cache = zeros({1, kCacheWidth}, {.device = device_});
  buffer_ = zeros({16, 256}, {.device = device_});
  centre_ = zeros({1, 4}, {.device = device_});
}

void Machine::end_iteration() {
  std::erase_if(tensors_, [&](const auto& entry) { return entry.first >= first_temporary_; });
  ++iteration_;
}

Tensor& Machine::pick_carried() {
  const auto is_carried = [&](const auto& entry) { return entry.first < first_temporary_; };
  const auto count = static_cast<uint32_t>(std::count_if(tensors_.begin(), tensors_.end(), is_carried));
  internal::require(count > 0, "no tensor is carried");
  auto& [name, tensor] = tensors_[choose(count)];
  description_ += internal::concat(" t", name);
  return tensor;
}

std::vector<Machine::Kind> Machine::loop_kinds() {
  return {
      {"carry", 10,
       [](Machine& m) {
         Tensor& state = m.pick_carried();
         const Tensor other = m.pick_beside(state);
         const Tensor next = m.choose(2) == 0 ? tanh(state + other) : state * 0.9 + other.mean() * 0.1;
         state = m.choose(8) == 0 ? next : next.detach();
       }},
      {"fold in an upload", 10,
       [](Machine& m) {
         const NoGradGuard no_grad;
         Tensor x = randn(m.pick_carried().sizes()).to(m.device_);
         for (auto& [name, state] : m.tensors_) {
           if (name < m.first_temporary_ && state.sizes() == x.sizes()) x = state = tanh(state + x);
         }
       }},
      {"fill a part", 8,
       [](Machine& m) {
         const Tensor row = m.choose(2) == 0 ? randn(256).to(m.device_) : m.pick_floating().detach().mean();
         m.buffer_[m.iteration_ % m.buffer_.size(0)].copy_(row.tanh());
       }},
      {"grow the caches", 6,
       [](Machine& m) {
         Tensor x =
             m.choose(4) == 0 ? randn({1, kCacheWidth}, {.device = m.device_}) : randn({1, kCacheWidth}).to(m.device_);
         for (Tensor& cache : m.caches_) {
           cache = cat({cache, x.tanh()});
           x = x + matmul(matmul(x, cache.t()).softmax(1), cache);
         }
       }},
      {"collect", 5,
       [](Machine& m) {
         const Tensor x = m.pick_floating().detach();
         const uint32_t which = m.choose(3);
         m.collected_.push_back(which == 0   ? x.mean()
                                : which == 1 ? x.tanh()
                                             : randn(4).to(m.device_).expand({256, 4}) * x.mean());
       }},
      {"train", 8,
       [](Machine& m) {
         const AutoGradMode with_grad(true);
         const Tensor x = through_layers(randn({96, 4}).to(m.device_), m.parameters_, 1 + m.choose(12));
         x.square().mean().backward();
         m.keep(x.detach());
       }},
      {"follow a teacher", 5,
       [](Machine& m) {
         const AutoGradMode with_grad(true);
         const uint32_t layers = 1 + m.choose(12);
         const Tensor x = randn({256, 4}).to(m.device_);
         const Tensor y = through_layers(x, m.averages_, layers);
         (through_layers(x, m.parameters_, layers) - (y - m.centre_)).square().mean().backward();
         m.centre_ = m.centre_ * 0.9 + y.mean(0, true) * 0.1;
       }},
      {"momentum of a large weight", 4,
       [](Machine& m) {
         if (!m.large_weight_.defined()) {
           m.large_weight_ = randn(8192).to(m.device_).requires_grad_();
           m.large_momentum_ = zeros_like(m.large_weight_);
         }
         const AutoGradMode with_grad(true);
         m.large_weight_.sum().backward();
         const NoGradGuard no_grad;
         m.large_weight_.sub_(m.large_momentum_.mul_(0.9).add_(m.large_weight_.grad()), 0.01);
         m.large_weight_.mutable_grad() = Tensor();
       }},
      {"update by hand", 8,
       [](Machine& m) {
         const NoGradGuard no_grad;
         const bool in_place = m.choose(2) == 0;
         for (size_t i = 0; i < m.parameters_.size(); ++i) {
           const Tensor& parameter = m.parameters_[i];
           if (!parameter.grad().defined()) continue;
           Tensor& momentum = m.averages_[i];
           momentum = in_place ? momentum.mul_(0.9).add_(parameter.grad()) : momentum * 0.9 + parameter.grad();
           parameter.sub_(momentum, 0.01);
           parameter.mutable_grad() = Tensor();
         }
       }},
      {"average the weights", 4,
       [](Machine& m) {
         const NoGradGuard no_grad;
         for (size_t i = 0; i < m.parameters_.size(); ++i) m.averages_[i].mul_(0.9).add_(m.parameters_[i], 0.1);
       }},
  };
}

}  // namespace remat::testing
