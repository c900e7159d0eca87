#include <remat/ops/convolution/cudnn_algorithms.h>
#include <remat/ops/cudnn_dtype.h>

#include <remat/device/cuda/cuda_backend.h>

#include <cudnn_frontend.h>

#include <mutex>

namespace remat::internal {
namespace {

namespace fe = cudnn_frontend;

enum Uid : int64_t { kInput = 1, kWeight, kOutput };

void check_frontend(fe::error_t status, const char* step) {
  if (status.is_bad()) fail("cuDNN: ", step, " a convolution failed: ", status.get_message());
}

fe::graph::Tensor_attributes& describe(fe::graph::Tensor_attributes& tensor, Uid uid, const Dims& sizes) {
  return tensor.set_uid(uid).set_dim(sizes).set_stride(dense_along(sizes, 1, kFloat32).strides);
}

template <class Attributes>
Attributes attributes_of(const Convolution& conv) {
  return Attributes()
      .set_padding(conv.spatial(conv.padding))
      .set_stride(conv.spatial(conv.stride))
      .set_dilation(conv.spatial(conv.dilation));
}

void add_operation(fe::graph::Graph& description, const Convolution& conv) {
  const auto given = [&](Uid uid, const Dims& sizes) {
    fe::graph::Tensor_attributes tensor;
    return description.tensor(describe(tensor, uid, sizes));
  };
  if (conv.pass == ConvPass::kForward) {
    describe(*description.conv_fprop(given(kInput, conv.input_sizes()), given(kWeight, conv.weight_sizes()),
                                     attributes_of<fe::graph::Conv_fprop_attributes>(conv)),
             kOutput, conv.output_sizes())
        .set_output(true);
  } else if (conv.pass == ConvPass::kInputGradient) {
    describe(*description.conv_dgrad(given(kOutput, conv.output_sizes()), given(kWeight, conv.weight_sizes()),
                                     attributes_of<fe::graph::Conv_dgrad_attributes>(conv)),
             kInput, conv.input_sizes())
        .set_output(true);
  } else {
    describe(*description.conv_wgrad(given(kOutput, conv.output_sizes()), given(kInput, conv.input_sizes()),
                                     attributes_of<fe::graph::Conv_wgrad_attributes>(conv)),
             kWeight, conv.weight_sizes())
        .set_output(true);
  }
}

class CudnnConvCall final : public LibraryCall {
 public:
  CudnnConvCall(std::shared_ptr<fe::graph::Graph> description, int64_t index, ConvPass pass)
      : description_(std::move(description)), index_(index), pass_(pass) {}

  void run(CudaBackend& backend, const Pointers& pointers) const override {
    const Uid result = pass_ == ConvPass::kForward ? kOutput : pass_ == ConvPass::kInputGradient ? kInput : kWeight;
    std::unordered_map<int64_t, void*> addresses{{result == kOutput ? kInput : kOutput, pointers[Algorithm::kA]},
                                                 {result == kWeight ? kInput : kWeight, pointers[Algorithm::kB]},
                                                 {result, pointers[Algorithm::kResult]}};
    const std::lock_guard lock(mutex_);
    check_frontend(
        description_->execute_plan_at_index(backend.cudnn(), addresses, pointers[Algorithm::kWorkspace], index_),
        "running");
  }

 private:
  std::shared_ptr<fe::graph::Graph> description_;
  int64_t index_;
  ConvPass pass_;
  mutable std::mutex mutex_;  // cuDNN runs it on one thread at a time
};

}  // namespace

CudnnAlgorithms::CudnnAlgorithms(CudaBackend& backend, const Convolution& conv, DType dtype)
    : pass_(conv.pass), description_(std::make_shared<fe::graph::Graph>()) {
  description_->set_io_data_type(cudnn_dtype(dtype))
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  add_operation(*description_, conv);
  check_frontend(description_->validate(), "validating");
  check_frontend(description_->build_operation_graph(backend.cudnn()), "describing");
  check_frontend(description_->create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}), "planning");

  description_->deselect_numeric_notes(
      {fe::NumericalNote_t::NONDETERMINISTIC, fe::NumericalNote_t::DOWN_CONVERT_INPUTS});
  if (dtype == kFloat32 && !conv.tf32) description_->deselect_numeric_notes({fe::NumericalNote_t::TENSOR_CORE});
  // Those compile for about a second each.
  description_->deselect_behavior_notes({fe::BehaviorNote_t::RUNTIME_COMPILATION});
}

int64_t CudnnAlgorithms::count() const { return description_->get_execution_plan_count(); }

std::optional<Algorithm> CudnnAlgorithms::build(int64_t index) {
  if (description_->build_plan_at_index(index).is_bad()) return std::nullopt;
  int64_t bytes = 0;
  std::string name;
  check_frontend(description_->get_workspace_size_plan_at_index(index, bytes), "sizing the workspace of");
  check_frontend(description_->get_plan_name_at_index(index, name), "naming the engine of");
  return Algorithm{"cudnn_" + name, static_cast<size_t>(bytes),
                   std::make_shared<CudnnConvCall>(description_, index, pass_)};
}

}  // namespace remat::internal
