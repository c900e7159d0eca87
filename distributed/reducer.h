// Averages gradients in buckets while a backward pass goes on.
//
//     parameters    a | b c d | e | f g        in the model's order; e is large enough to go alone
//     backward      g f  e  d c b  a
//     reductions       |f g|e|     |b c d|a|   in this order, each once its gradients are whole
//
// The buckets and their order follow from the model alone. So all ranks start the same collectives in the same order,
// whichever parameters each one used, and no budget changes which elements are summed together.
//
// A bucket's gradients are packed into one tensor, and are views of that afterwards. No bucket is kept between steps,
// so the only memory beyond the gradients' own is one bucket's, while it is being packed.
#pragma once

#include <remat/distributed/data_parallel.h>
#include <remat/distributed/pending.h>
#include <remat/runtime/autograd/node.h>

#include <absl/container/flat_hash_map.h>

#include <deque>

namespace remat::internal {

class Reducer final : public GradientListener {
 public:
  Reducer(Tensors parameters, Tensors buffers, distributed::DataParallelOptions options);

  // These nest.
  void pause() { ++pauses_; }
  void resume() { --pauses_; }
  void reduce_now();

  void begin(absl::FunctionRef<bool(const TensorImpl&)> is_reached) override;
  void on_ready(const TensorImpl& leaf) override;
  void end() override;
  void abandon() noexcept override;

 private:
  struct Bucket {
    std::vector<size_t> members{};  // among the parameters
    std::vector<size_t> offsets{};  // in the pack
    size_t missing = 0;             // gradients that the pass has yet to finish
  };
  // All of a parameter that its bucket depends on.
  struct Traits {
    bool is_trained;
    DType dtype;
    Device device;

    bool operator==(const Traits&) const = default;
  };

  void open(absl::FunctionRef<bool(const TensorImpl&)> is_reached);
  void fill_buckets();
  void start_whole_buckets();
  Spec place_in_pack(const Bucket& bucket, size_t member) const;
  Tensor packed_gradients(const Bucket& bucket);
  void hand_back_gradients();

  Tensors parameters_;
  Tensors buffers_;
  distributed::DataParallelOptions options_;
  std::vector<uint64_t> buffer_versions_;  // as last shared
  std::vector<Traits> traits_;
  std::vector<Bucket> buckets_;  // in the order of their reductions
  absl::flat_hash_map<const TensorImpl*, size_t> bucket_of_;
  int pauses_ = 0;

  bool is_open_ = false;
  std::deque<Pending> started_;  // one for each of the first buckets
  std::vector<double> is_used_;  // by parameter
};

}  // namespace remat::internal
