#pragma once

#include <remat/nn/files/serialize.h>

#include <functional>
#include <memory>

namespace remat {
namespace internal {
class Reducer;
}  // namespace internal

namespace distributed {

struct DataParallelOptions {
  // Gradients are reduced in buckets of about this size. It must be the same on all ranks, and can change the bits.
  size_t bucket_bytes = size_t{25} << 20U;
  // After each reduction, every rank takes rank 0's values of the buffers that have changed.
  bool broadcast_buffers = true;
  // For measuring: it is called with a bucket's bytes just before their reduction starts.
  std::function<void(size_t)> before_reduction{};
};

// Keeps the ranks' copies of a model alike. For as long as it exists, each backward pass that reaches the model leaves
// the mean of the ranks' gradients in grad(). Any parameter may be shared, or unused on some ranks or on all.
class GradientAverager {
 public:
  // While one exists, backward passes only add to this rank's own gradients. The next pass after that reduces the sum.
  class [[nodiscard]] NoSync {
   public:
    explicit NoSync(const GradientAverager& averager);
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync();

   private:
    std::shared_ptr<internal::Reducer> reducer_;
  };

  // All ranks make one at the same point, when the model is complete and on its device. If their models differ in any
  // name, shape or dtype, all throw. Otherwise all take rank 0's parameters and buffers.
  explicit GradientAverager(const nn::Module& model, const DataParallelOptions& options = {});

  NoSync no_sync() const { return NoSync(*this); }
  // Does what the end of a backward pass does. A rank with no batch calls it while the others run backward.
  void reduce_gradients() const;

 private:
  std::shared_ptr<internal::Reducer> reducer_;
};

// An averager that also stands for its model: `DistributedDataParallel parallel(model); parallel(x).sum().backward();`.
template <ModuleHandle Handle>
class DistributedDataParallel : public GradientAverager {
 public:
  explicit DistributedDataParallel(Handle model, const DataParallelOptions& options = {})
      : GradientAverager(*model, options), module(std::move(model)) {}

  auto* operator->() const { return &*module; }
  template <class... Arguments>
  auto operator()(const Arguments&... arguments) const {
    return module->scoped([&] { return module->forward(arguments...); }, arguments...);
  }

  const Handle module;
};

}  // namespace distributed
}  // namespace remat
