#include <remat/distributed/reducer.h>

#include <remat/ops/common.h>
#include <remat/ops/copy/pack.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <map>

namespace remat::internal {
namespace {

// The bucket of the model's first parameters goes last, when no work is left to hide it. So it is small.
constexpr size_t kLastBucketBytes = size_t{1} << 20U;

}  // namespace

Reducer::Reducer(Tensors parameters, Tensors buffers, distributed::DataParallelOptions options)
    : parameters_(std::move(parameters)), buffers_(std::move(buffers)), options_(std::move(options)) {
  for (const Tensor& buffer : buffers_) buffer_versions_.push_back(storage_of(buffer).version);
}

void Reducer::fill_buckets() {
  struct Filling {
    size_t bucket;
    size_t room;
  };
  // Vectors have buckets of their own, which go just before the last. They are tiny, and a layer's first norm is often
  // registered after its matrices, whose reduction would then wait for it.
  std::map<std::tuple<Device, DType, bool>, Filling> filling;
  buckets_.clear();
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const size_t bytes = parameters_[i].nbytes();
    if (!traits_[i].is_trained || bytes == 0) continue;
    const size_t capacity =
        buckets_.empty() ? std::min(kLastBucketBytes, options_.bucket_bytes) : options_.bucket_bytes;
    Filling& current = filling[{traits_[i].device, traits_[i].dtype, parameters_[i].dim() <= 1}];
    if (bytes > current.room) {
      current = {buckets_.size(), capacity};
      buckets_.emplace_back();
    }
    current.room -= std::min(bytes, current.room);
    buckets_[current.bucket].members.push_back(i);
  }
  const auto has_vectors = [&](const Bucket& bucket) { return parameters_[bucket.members[0]].dim() <= 1; };
  if (!buckets_.empty()) std::stable_partition(buckets_.begin() + 1, buckets_.end(), has_vectors);
  std::ranges::reverse(buckets_);
  bucket_of_.clear();
  for (size_t i = 0; i < buckets_.size(); ++i) {
    std::vector<size_t> sizes;
    for (const size_t member : buckets_[i].members) {
      bucket_of_[&impl_of(parameters_[member])] = i;
      sizes.push_back(parameters_[member].nbytes());
    }
    buckets_[i].offsets = offsets_in_pack(sizes);
  }
}

void Reducer::begin(absl::FunctionRef<bool(const TensorImpl&)> is_reached) {
  if (pauses_ == 0 || is_open_) open(is_reached);
}

void Reducer::open(absl::FunctionRef<bool(const TensorImpl&)> is_reached) {
  require(!is_open_, "DistributedDataParallel: a backward pass reached the model while another was reducing its ",
          "gradients; run both under no_sync(), and then call reduce_gradients()");
  // A program may freeze, thaw or convert parameters between steps.
  std::vector<Traits> traits;
  for (const Tensor& each : parameters_) traits.push_back({each.requires_grad(), each.dtype(), each.device()});
  if (std::exchange(traits_, traits) != traits) fill_buckets();
  for (Bucket& bucket : buckets_) {
    bucket.missing = static_cast<size_t>(
        std::ranges::count_if(bucket.members, [&](size_t member) { return is_reached(impl_of(parameters_[member])); }));
  }
  is_used_.assign(parameters_.size(), 0);
  is_open_ = true;
}

void Reducer::reduce_now() {
  const NoGradGuard no_grad;
  open([](const TensorImpl& /*leaf*/) { return false; });
  const absl::Cleanup close = [&] { abandon(); };
  end();
}

void Reducer::on_ready(const TensorImpl& leaf) {
  const auto found = bucket_of_.find(&leaf);
  if (!is_open_ || found == bucket_of_.end()) return;
  --buckets_[found->second].missing;
  start_whole_buckets();
}

void Reducer::start_whole_buckets() {
  const OriginScope scope({kNoModule, Pass::kBackward});
  while (started_.size() < buckets_.size() && buckets_[started_.size()].missing == 0) {
    const Bucket& bucket = buckets_[started_.size()];
    const Tensor packed = packed_gradients(bucket);
    if (options_.before_reduction) options_.before_reduction(packed.nbytes());
    started_.emplace_back(Collective{Collective::Kind::kAllReduce, distributed::ReduceOp::AVG}, packed);
    // That frees their own bytes, and keeps hooks from the pack while it is lent.
    for (const size_t member : bucket.members) parameters_[member].mutable_grad() = Tensor();
  }
}

Spec Reducer::place_in_pack(const Bucket& bucket, size_t member) const {
  const Tensor& parameter = parameters_[bucket.members[member]];
  Spec spec = dense_like(spec_of(parameter), parameter.dtype());
  spec.offset = static_cast<int64_t>(bucket.offsets[member] / element_size(spec.dtype));
  return spec;
}

Tensor Reducer::packed_gradients(const Bucket& bucket) {
  const Tensor& first = parameters_[bucket.members[0]];
  const Spec whole =
      contiguous_spec(static_cast<int64_t>(bucket.offsets.back() / element_size(first.dtype())), first.dtype());
  Tensors grads;
  // So it is for a gradient that goes alone, and for those that have been kept since the last reduction.
  bool is_packed = true;
  for (size_t i = 0; i < bucket.members.size(); ++i) {
    const Tensor& parameter = parameters_[bucket.members[i]];
    const Tensor grad = parameter.grad();
    is_used_[bucket.members[i]] = grad.defined() ? 1 : 0;
    require(!grad.defined() || grad.sizes() == parameter.sizes(), "a gradient does not have its parameter's shape, ",
            parameter.sizes());
    const Spec place = place_in_pack(bucket, i);
    grads.push_back(grad.defined() ? with_spec(grad, dense_like(place, place.dtype)) : grad);
    is_packed = is_packed && grad.defined() && spec_of(grads[i]).offset == place.offset &&
                &storage_of(grads[i]) == &storage_of(grads[0]) && storage_of(grads[i]).bytes == whole.bytes();
  }
  if (is_packed) return alias(grads[0], whole);
  Tensor packed = std::ranges::any_of(grads, &Tensor::defined) ? pack(grads, bucket.offsets, whole.dtype)
                                                               : full_with_spec(whole, first.device(), 0);
  end_lineage(packed, Role::kGradient, kNoModule);
  return packed;
}

void Reducer::end() {
  if (!is_open_) return;
  for (Bucket& bucket : buckets_) bucket.missing = 0;
  start_whole_buckets();

  // One exchange between the hosts tells which parameters any rank has used, and which buffers any has written.
  std::vector<double> flags = is_used_;
  for (size_t i = 0; i < buffers_.size(); ++i)
    flags.push_back(storage_of(buffers_[i]).version != buffer_versions_[i] ? 1 : 0);
  flags = distributed::all_reduce(std::move(flags), distributed::ReduceOp::MAX);
  std::copy_n(flags.begin(), is_used_.size(), is_used_.begin());
  for (const Pending& reduction : started_) reduction.finish();
  hand_back_gradients();

  Tensors written;
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (flags[parameters_.size() + i] != 0) written.push_back(buffers_[i]);
  }
  broadcast_all(written, 0);
  for (size_t i = 0; i < buffers_.size(); ++i) buffer_versions_[i] = storage_of(buffers_[i]).version;
}

void Reducer::abandon() noexcept { hand_back_gradients(); }

// A parameter that no rank used keeps no gradient, so the optimizer passes over it as it would in one process.
void Reducer::hand_back_gradients() {
  for (size_t i = 0; i < started_.size(); ++i) {
    const Bucket& bucket = buckets_[i];
    for (size_t member = 0; member < bucket.members.size(); ++member) {
      if (is_used_[bucket.members[member]] == 0) continue;
      parameters_[bucket.members[member]].mutable_grad() = alias(started_[i].tensor(), place_in_pack(bucket, member));
    }
  }
  started_.clear();
  is_open_ = false;
}

}  // namespace remat::internal
