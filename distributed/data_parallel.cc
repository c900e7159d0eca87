#include <remat/distributed/data_parallel.h>

#include <remat/distributed/job.h>
#include <remat/distributed/reducer.h>
#include <remat/ops/common.h>

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

namespace remat::distributed {
namespace {

using namespace internal;

// A line for each thing that decides what the collectives carry.
std::string description_of(const nn::Module& model, const DataParallelOptions& options) {
  std::vector<std::string> lines{
      concat("bucket_bytes ", options.bucket_bytes, " and broadcast_buffers ", options.broadcast_buffers)};
  for (const bool are_buffers : {false, true}) {
    for (const auto& [name, tensor] : are_buffers ? model.named_buffers() : model.named_parameters()) {
      const char* kind = are_buffers              ? "the buffer "
                         : tensor.requires_grad() ? "the parameter "
                                                  : "the frozen parameter ";
      const Spec& spec = spec_of(tensor);
      lines.push_back(concat(kind, name, " as ", shape_text(spec), " on ", Device(tensor.device().type()),
                             spec.is_contiguous() ? "" : concat(" with strides ", spec.strides)));
    }
  }
  lines.emplace_back("nothing more");
  return absl::StrJoin(lines, "\n");
}

void require_same_model(const std::string& description) {
  const std::vector<std::string> own = absl::StrSplit(description, '\n');
  const std::vector<std::string> first = absl::StrSplit(broadcast_text(description, 0), '\n');
  const auto [ours, theirs] = std::ranges::mismatch(own, first);
  if (ours == own.end() || theirs == first.end()) return require_of_all(std::nullopt);
  require_of_all(
      concat("the ranks have different models: rank ", rank(), " has ", *ours, ", where rank 0 has ", *theirs));
}

}  // namespace

GradientAverager::GradientAverager(const nn::Module& model, const DataParallelOptions& options) {
  const Tensors parameters = model.parameters();
  const Tensors buffers = model.buffers();
  for (const Tensor& parameter : parameters)
    require(impl_of(parameter).listener.expired(), "DistributedDataParallel: the model is wrapped already");
  if (!is_launched()) return;
  require_same_model(description_of(model, options));
  broadcast_all(parameters, 0);
  broadcast_all(buffers, 0);
  reducer_ = std::make_shared<Reducer>(parameters, options.broadcast_buffers ? buffers : Tensors(), options);
  for (const Tensor& parameter : parameters) impl_of(parameter).listener = reducer_;
}

void GradientAverager::reduce_gradients() const {
  if (reducer_) reducer_->reduce_now();
}

GradientAverager::NoSync::NoSync(const GradientAverager& averager) : reducer_(averager.reducer_) {
  if (reducer_) reducer_->pause();
}

GradientAverager::NoSync::~NoSync() {
  if (reducer_) reducer_->resume();
}

}  // namespace remat::distributed
