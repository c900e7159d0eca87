#include <remat/python/torch/replay/switches.h>

#include <ATen/Parallel.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>

#include <cstring>
#include <span>

// ATen/autocast_mode.h would bring in every op's header.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
TORCH_API void set_autocast_dtype(at::DeviceType device_type, at::ScalarType dtype);
}  // namespace at::autocast

namespace remat::internal {
namespace {

using at::Context;

struct Setting {
  int32_t (*get)(Context&);
  void (*set)(Context&, int32_t);
};

template <auto kGet, auto kSet>
constexpr Setting member_setting() {
  using Type = decltype((std::declval<Context&>().*kGet)());
  return {[](Context& context) { return static_cast<int32_t>((context.*kGet)()); },
          [](Context& context, int32_t value) { (context.*kSet)(static_cast<Type>(value)); }};
}

// One that later PyTorches have.
#define REMAT_NEWER_SETTING(getter, setter)            \
  []<class C>(C*) -> Setting {                         \
    if constexpr (requires { &C::getter; }) {          \
      return member_setting<&C::getter, &C::setter>(); \
    } else {                                           \
      return {[](Context&) { return 0; }, nullptr};    \
    }                                                  \
  }(static_cast<Context*>(nullptr))

template <auto kGet, auto kSet>
constexpr Setting reduction_setting() {
  return {[](Context& context) { return static_cast<int32_t>((context.*kGet)()); },
          [](Context& context, int32_t value) {
            const auto option = static_cast<at::CuBLASReductionOption>(value);
            (context.*kSet)(option == at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK,
                            option != at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK);
          }};
}

template <c10::DeviceType kDevice>
constexpr Setting autocast_setting() {
  return {
      [](Context&) { return static_cast<int32_t>(at::autocast::get_autocast_dtype(kDevice)); },
      [](Context&, int32_t value) { at::autocast::set_autocast_dtype(kDevice, static_cast<c10::ScalarType>(value)); }};
}

// The thread's flag is set by making a guard, and cleared by destroying one whose only member says that it set it.
void set_tf32_disabled(Context& /*context*/, int32_t is_disabled) {
  static_assert(sizeof(at::NoTF32Guard) == sizeof(bool));
  alignas(at::NoTF32Guard) std::array<std::byte, sizeof(at::NoTF32Guard)> bytes{};
  auto* guard = new (bytes.data()) at::NoTF32Guard;
  if (is_disabled != 0) return;
  const bool has_set_it = true;
  std::memcpy(static_cast<void*>(guard), &has_set_it, sizeof(has_set_it));
  guard->~NoTF32Guard();
}

// Attention's back ends in their order of priority, four bits each.
int32_t attention_order(Context& context) {
  uint32_t order = 0;
  for (const at::SDPBackend backend : context.sDPPriorityOrder()) order = order << 4U | static_cast<uint32_t>(backend);
  return static_cast<int32_t>(order);
}

void set_attention_order(Context& context, int32_t packed) {
  std::vector<int64_t> order(at::num_sdp_backends);
  for (auto backend = order.rbegin(); backend != order.rend(); ++backend, packed /= 16) *backend = packed % 16;
  context.setSDPPriorityOrder(order);
}

bool may_set_thread_count = true;

constexpr std::array kCommonSettings{
    Setting{[](Context&) {
              const c10::AutogradState& state = c10::AutogradState::get_tls_state();
              return (state.get_grad_mode() ? 1 : 0) + (state.get_inference_mode() ? 2 : 0);
            },
            [](Context&, int32_t value) {
              c10::AutogradState::get_tls_state().set_grad_mode(value % 2 != 0);
              c10::AutogradState::get_tls_state().set_inference_mode(value / 2 != 0);
            }},
    Setting{[](Context&) { return static_cast<int32_t>(c10::get_default_dtype_as_scalartype()); },
            [](Context&, int32_t value) {
              c10::set_default_dtype(c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(value)));
            }},
    Setting{
        [](Context& context) {
          return (context.deterministicAlgorithms() ? 1 : 0) + (context.deterministicAlgorithmsWarnOnly() ? 2 : 0);
        },
        [](Context& context, int32_t value) { context.setDeterministicAlgorithms(value % 2 != 0, value / 2 != 0); }},
    Setting{[](Context&) { return at::NoTF32Guard::should_disable_tf32() ? 1 : 0; }, set_tf32_disabled},
    member_setting<&Context::deterministicFillUninitializedMemory, &Context::setDeterministicFillUninitializedMemory>(),
    // Fused transformer layers and custom ops choose an attention within their kernel.
    member_setting<&Context::userEnabledFlashSDP, &Context::setSDPUseFlash>(),
    member_setting<&Context::userEnabledMathSDP, &Context::setSDPUseMath>(),
    member_setting<&Context::allowFP16BF16ReductionMathSDP, &Context::setAllowFP16BF16ReductionMathSDP>(),
    REMAT_NEWER_SETTING(allowNativeAot, setAllowNativeAot),
    REMAT_NEWER_SETTING(maskUnconditionalNativeAot, setMaskUnconditionalNativeAot),
};

constexpr std::array kCpuSettings{
    autocast_setting<c10::kCPU>(),
    Setting{[](Context&) { return at::get_num_threads(); },
            [](Context&, int32_t count) {
              if (may_set_thread_count) at::set_num_threads(count);
            }},
    member_setting<&Context::userEnabledMkldnn, &Context::setUserEnabledMkldnn>(),
    member_setting<&Context::deterministicMkldnn, &Context::setDeterministicMkldnn>(),
    member_setting<&Context::userEnabledNNPACK, &Context::setUserEnabledNNPACK>(),
    member_setting<&Context::allowFP16ReductionCPU, &Context::setAllowFP16ReductionCPU>(),
};

constexpr std::array kGpuSettings{
    autocast_setting<c10::kCUDA>(),
    member_setting<&Context::userEnabledCuDNN, &Context::setUserEnabledCuDNN>(),
    member_setting<&Context::benchmarkCuDNN, &Context::setBenchmarkCuDNN>(),
    member_setting<&Context::deterministicCuDNN, &Context::setDeterministicCuDNN>(),
    member_setting<&Context::allowFP16AccumulationCuBLAS, &Context::setAllowFP16AccumulationCuBLAS>(),
    reduction_setting<&Context::allowFP16ReductionCuBLAS, &Context::setAllowFP16ReductionCuBLAS>(),
    reduction_setting<&Context::allowBF16ReductionCuBLAS, &Context::setAllowBF16ReductionCuBLAS>(),
    member_setting<&Context::blasPreferredBackend, &Context::setBlasPreferredBackend>(),
    member_setting<&Context::linalgPreferredBackend, &Context::setLinalgPreferredBackend>(),
    Setting{[](Context& context) { return context._SMCarveout_EXPERIMENTAL().value_or(-1); },
            [](Context& context, int32_t count) {
              context._setSMCarveout_EXPERIMENTAL(count < 0 ? std::nullopt : std::optional(count));
            }},
    member_setting<&Context::userEnabledMemEfficientSDP, &Context::setSDPUseMemEfficient>(),
    member_setting<&Context::userEnabledCuDNNSDP, &Context::setSDPUseCuDNN>(),
    member_setting<&Context::userEnabledFA3SDP, &Context::setSDPUseFA3>(),
    Setting{attention_order, set_attention_order},
    REMAT_NEWER_SETTING(userEnabledFA4SDP, setSDPUseFA4),
    REMAT_NEWER_SETTING(cudnnDepthwiseKernel, setCuDNNDepthwiseKernel),
    REMAT_NEWER_SETTING(preferCublasltGroupedGemm, setPreferCublasltGroupedGemm),
};
#undef REMAT_NEWER_SETTING
static_assert(kCommonSettings.size() + kGpuSettings.size() <= Switches::kMostSettings);

template <class Visit>
void for_each_setting(c10::DeviceType device, Visit visit) {
  size_t position = 0;
  for (const Setting& setting : kCommonSettings) visit(setting, position++);
  for (const Setting& setting : device == c10::kCPU ? std::span<const Setting>(kCpuSettings) : kGpuSettings)
    visit(setting, position++);
}

void change(const Switches& from, const Switches& to) {
  c10::impl::_force_tls_local_dispatch_key_set(to.keys);
  fesetmode(&to.floating_point);
  for_each_setting(to.device, [&](const Setting& setting, size_t position) {
    if (from.settings[position] != to.settings[position]) setting.set(at::globalContext(), to.settings[position]);
  });
}

// From the most general to the three kinds of op.
std::array<std::pair<at::Float32Backend, at::Float32Op>, 5> precision_keys(c10::DeviceType device) {
  const at::Float32Backend library = device == c10::kCPU ? at::Float32Backend::MKLDNN : at::Float32Backend::CUDA;
  return {{{at::Float32Backend::GENERIC, at::Float32Op::ALL},
           {library, at::Float32Op::ALL},
           {library, at::Float32Op::MATMUL},
           {library, at::Float32Op::CONV},
           {library, at::Float32Op::RNN}}};
}

// Older PyTorches tell only what is in force. That is the key's own once the more general ones are cleared.
template <class AnyContext>
at::Float32Precision own_precision(AnyContext& context, at::Float32Backend library, at::Float32Op op) {
  if constexpr (requires { context.rawFloat32Precision(library, op); }) {
    return context.rawFloat32Precision(library, op);
  } else {
    return context.float32Precision(library, op);
  }
}

}  // namespace

Switches::Switches(c10::DeviceType device_type) : device(device_type), keys(c10::impl::tls_local_dispatch_key_set()) {
  Context& context = at::globalContext();
  fegetmode(&floating_point);
  const auto all = precision_keys(device);
  for (size_t i = 0; i < precisions.size(); ++i)
    precisions[i] = context.float32Precision(all[i + 2].first, all[i + 2].second);
  for_each_setting(device, [&](const Setting& setting, size_t position) { settings[position] = setting.get(context); });
}

// A kernel in Python must not meet the modes, such as torch.device's, that happen to be on now.
SwitchesScope::SwitchesScope(const Switches& recorded)
    : recorded_(recorded),
      before_(recorded.device),
      torch_function_(at::impl::PythonTorchFunctionTLS::get_disabled_state()) {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  change(before_, recorded);
  if (before_.precisions == recorded.precisions) return;
  Context& context = at::globalContext();
  const auto all = precision_keys(recorded.device);
  own_precisions_.emplace();
  for (size_t i = 0; i < all.size(); ++i) {
    (*own_precisions_)[i] = own_precision(context, all[i].first, all[i].second);
    context.setFloat32Precision(all[i].first, all[i].second,
                                i < 2 ? at::Float32Precision::NONE : recorded.precisions[i - 2]);
  }
}

SwitchesScope::~SwitchesScope() {
  const auto all = precision_keys(recorded_.device);
  for (size_t i = 0; own_precisions_ && i < all.size(); ++i)
    at::globalContext().setFloat32Precision(all[i].first, all[i].second, (*own_precisions_)[i]);
  change(recorded_, before_);
  at::impl::PythonTorchFunctionTLS::set_disabled_state(torch_function_);
}

void leave_thread_count_alone() { may_set_thread_count = false; }

}  // namespace remat::internal
