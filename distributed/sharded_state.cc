#include <remat/distributed/sharded_state.h>

#include <remat/distributed/job.h>
#include <remat/distributed/pending.h>
#include <remat/nn/optim/sharding.h>

#include <algorithm>

namespace remat::distributed {
namespace {

using namespace internal;

// Whole parameters are shared out, so that any rule works, whatever it needs of a parameter's shape.
class WholeParameters final : public Sharding {
 public:
  bool is_own(const optim::Optimizer& optimizer, size_t parameter) override {
    assign_new(optimizer.parameters());
    return owners_[parameter] == rank();
  }

  void share_updates(const optim::Optimizer& optimizer) override {
    const Tensors& parameters = optimizer.parameters();
    assign_new(parameters);
    std::vector<Tensors> by_owner(loads_.size());
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i].grad().defined()) by_owner[static_cast<size_t>(owners_[i])].push_back(parameters[i]);
    }
    for (size_t owner = 0; owner < by_owner.size(); ++owner) broadcast_all(by_owner[owner], static_cast<int>(owner));
  }

 private:
  // The largest first, each to the rank with the least so far. A group that is added later moves no state.
  void assign_new(const Tensors& parameters) {
    std::vector<size_t> fresh;
    for (size_t i = owners_.size(); i < parameters.size(); ++i) fresh.push_back(i);
    const auto load_of = [&](size_t i) { return parameters[i].requires_grad() ? parameters[i].numel() : 1; };
    std::ranges::stable_sort(fresh, std::greater(), load_of);
    owners_.resize(parameters.size());
    for (const size_t i : fresh) {
      const auto lightest = std::ranges::min_element(loads_);
      *lightest += load_of(i);
      owners_[i] = static_cast<int>(lightest - loads_.begin());
    }
  }

  std::vector<int> owners_;
  std::vector<int64_t> loads_ = std::vector<int64_t>(static_cast<size_t>(world_size()));
};

}  // namespace

void shard_state(optim::Optimizer& optimizer) {
  if (world_size() > 1 && Sharding::of(optimizer) == nullptr)
    Sharding::attach(optimizer, std::make_shared<WholeParameters>());
}

}  // namespace remat::distributed
