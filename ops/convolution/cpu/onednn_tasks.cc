// Convolution through oneDNN, a few whole images at a time. oneDNN would cut its sums by the number of threads, so it
// is told that there is one.
#include <remat/ops/convolution/cpu/tasks.h>

#include <remat/allocator/arena.h>
#include <remat/ops/kernel/cpu_threads.h>

#include <oneapi/dnnl/dnnl.hpp>
#include <string_view>

namespace remat::internal {
namespace {

using Description = dnnl::memory::desc;
using Layout = dnnl::memory::format_tag;

// With fewer images, GEMM's tiles keep more threads busy.
constexpr int64_t kLeastBatch = 4;
constexpr int64_t kActivationTasks = 32;

// A divisor of the batch, so that one kernel serves all tasks.
int64_t images_per_task(const Convolution& conv) {
  const int64_t wanted_tasks = conv.pass == ConvPass::kWeightGradient ? kWeightGradientTasks : kActivationTasks;
  int64_t images = std::max<int64_t>(conv.batch / wanted_tasks, 1);
  while (conv.batch % images != 0) --images;
  return images;
}

Description describe_images(const Convolution& conv, int64_t images, int64_t channels, const Extent3d& extent) {
  return {conv.sizes(images, channels, extent).vec(), dnnl::memory::data_type::f32,
          conv.is_3d ? Layout::ndhwc : Layout::nhwc};
}

// In the tensor's layout, or in whichever oneDNN prefers.
Description describe_weight(const Convolution& conv, bool as_tensor) {
  Dims sizes = conv.sizes(conv.out_channels / conv.groups, conv.in_channels / conv.groups, conv.kernel);
  Layout layout = conv.is_3d ? Layout::odhwi : Layout::ohwi;
  if (conv.groups > 1) {
    sizes = with_inserted(sizes, 0, conv.groups);
    layout = conv.is_3d ? Layout::godhwi : Layout::gohwi;
  }
  return {sizes.vec(), dnnl::memory::data_type::f32, as_tensor ? layout : Layout::any};
}

const dnnl::engine& cpu_engine() {
  static const auto* const engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

dnnl::primitive_attr with_our_scratch() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

// It is empty if oneDNN has no kernel for the shape.
dnnl::primitive_desc choose_kernel(const Convolution& conv, const Description& input, const Description& output) {
  const Description weight = describe_weight(conv, false);
  const auto stride = conv.spatial(conv.stride).vec();
  const auto padding = conv.spatial(conv.padding).vec();
  const auto gaps = conv.spatial({conv.dilation.d - 1, conv.dilation.h - 1, conv.dilation.w - 1}).vec();
  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  constexpr auto kTraining = dnnl::prop_kind::forward_training;
  constexpr bool kMayBeEmpty = true;
  const dnnl::primitive_attr attributes = with_our_scratch();
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::convolution_forward::primitive_desc forward(cpu_engine(), kTraining, kDirect, input, weight, output,
                                                          stride, gaps, padding, padding, attributes, kMayBeEmpty);
  const auto backward = [&]<class Pass>() -> typename Pass::primitive_desc {
    return {cpu_engine(), kDirect, input,   weight,  output,     stride,
            gaps,         padding, padding, forward, attributes, kMayBeEmpty};
  };
#else
  const dnnl::convolution_forward::primitive_desc forward(
      {kTraining, kDirect, input, weight, output, stride, gaps, padding, padding}, attributes, cpu_engine(),
      kMayBeEmpty);
  const auto backward = [&]<class Pass>() -> typename Pass::primitive_desc {
    return {{kDirect, input, weight, output, stride, gaps, padding, padding},
            attributes,
            cpu_engine(),
            forward,
            kMayBeEmpty};
  };
#endif
  if (!forward || conv.pass == ConvPass::kForward) return forward;
  if (conv.pass == ConvPass::kInputGradient) return backward.operator()<dnnl::convolution_backward_data>();
  return backward.operator()<dnnl::convolution_backward_weights>();
}

// oneDNN's other kernels are plain loops, or go through a GEMM that allocates for itself.
bool is_generated_code(const dnnl::primitive_desc& kernel) {
  const std::string_view name = kernel.impl_info_str();
  return (name.starts_with("jit") || name.starts_with("br")) && name.find("gemm:") == std::string_view::npos;
}

// A strided 1 x 1 kernel first copies the pixels that it reads to its scratch. oneDNN 2.6 and 3.13 reserve that for the
// true number of channels, but may write whole vectors of them.
bool overruns_scratch(const Convolution& conv) {
  constexpr int64_t kWidestVector = 16;
  return conv.kernel.volume() == 1 && conv.stride.volume() > 1 && conv.in_channels / conv.groups % kWidestVector != 0;
}

class OneDnnTasks final : public ConvTasks {
 public:
  OneDnnTasks(const Convolution& conv, int64_t tasks, const dnnl::primitive_desc& kernel, const Description& input,
              const Description& output)
      : pass_(conv.pass),
        tasks_(tasks),
        input_(input),
        output_(output),
        weight_(writes_weight() ? kernel.diff_weights_desc() : kernel.weights_desc()),
        weight_from_(writes_weight() ? weight_ : describe_weight(conv, true)),
        weight_to_(writes_weight() ? describe_weight(conv, true) : weight_),
        convolve_(kernel),
        rearrange_(
            dnnl::reorder::primitive_desc(cpu_engine(), weight_from_, cpu_engine(), weight_to_, with_our_scratch())) {}

  Needs needs() const override {
    const size_t scratch_bytes = std::max(convolve_.scratch.get_size(), rearrange_.scratch.get_size());
    return {tasks_, static_cast<int64_t>(align_up(scratch_bytes) / sizeof(float)), floats_in(weight_), true};
  }

  void run(int64_t task, const ConvData& data, float* scratch) const override {
    convolve_({{pass_ == ConvPass::kInputGradient ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC,
                {input_, cpu_engine(), data.input + task * floats_in(input_)}},
               {writes_weight() ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS, {weight_, cpu_engine(), data.weight}},
               {pass_ == ConvPass::kForward ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST,
                {output_, cpu_engine(), data.output + task * floats_in(output_)}}},
              scratch);
  }

  void rearrange_weight(float* from, float* to, float* scratch) const override {
    rearrange_({{DNNL_ARG_FROM, {weight_from_, cpu_engine(), from}}, {DNNL_ARG_TO, {weight_to_, cpu_engine(), to}}},
               scratch);
  }

 private:
  // Threads may run one at once, each with its own scratch.
  struct Kernel {
    template <class Choice>
    explicit Kernel(const Choice& choice) : code(choice.get()), scratch(choice.scratchpad_desc()) {}

    void operator()(std::unordered_map<int, dnnl::memory> arguments, float* scratch_floats) const {
      const CpuThreadsScope alone(1);
      arguments.try_emplace(DNNL_ARG_SCRATCHPAD, scratch, cpu_engine(), scratch_floats);
      dnnl::stream stream(cpu_engine());
      code.execute(stream, arguments);
      stream.wait();
    }

    dnnl::primitive code;
    Description scratch;
  };

  static int64_t floats_in(const Description& tensor) {
    return static_cast<int64_t>(tensor.get_size() / sizeof(float));
  }
  bool writes_weight() const { return pass_ == ConvPass::kWeightGradient; }

  ConvPass pass_;
  int64_t tasks_;
  Description input_, output_;  // of one task
  Description weight_, weight_from_, weight_to_;
  Kernel convolve_, rearrange_;
};

}  // namespace

std::unique_ptr<ConvTasks> onednn_tasks(const Convolution& conv) {
  if (conv.batch < kLeastBatch || overruns_scratch(conv)) return nullptr;
  const CpuThreadsScope alone(1);
  const int64_t images = images_per_task(conv);
  const Description input = describe_images(conv, images, conv.in_channels, conv.input);
  const Description output = describe_images(conv, images, conv.out_channels, conv.output);
  const dnnl::primitive_desc kernel = choose_kernel(conv, input, output);
  if (!kernel || !is_generated_code(kernel)) return nullptr;
  return std::make_unique<OneDnnTasks>(conv, conv.batch / images, kernel, input, output);
}

}  // namespace remat::internal
