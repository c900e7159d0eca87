#include <remat/python/torch/host/fused_adam.h>

#include <remat/base/error.h>

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/stack.h>

#include <map>
#include <mutex>
#include <random>

namespace remat::internal {
namespace {

// The op's arguments. The first four lists are the operands of the formula.
enum Slot : uint8_t {
  kMaxSquares = 4,
  kSteps,
  kRate,
  kBeta1,
  kBeta2,
  kDecay,
  kEps,
  kAmsgrad,
  kMaximize,
  kGradScale,
  kFoundInf,
  kSlots
};
constexpr size_t kLists = 4;

bool is_left_out(const c10::IValue& tensor) { return !tensor.isTensor() || !tensor.toTensor().defined(); }

std::optional<AdamSettings> settings_of(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments) {
  const bool is_decoupled = schema.name() == "aten::_fused_adamw_";
  if ((!is_decoupled && schema.name() != "aten::_fused_adam_") || arguments.size() != kSlots) return std::nullopt;
  if (!arguments[kRate].isDouble() || arguments[kAmsgrad].toBool() || !is_left_out(arguments[kGradScale]) ||
      !is_left_out(arguments[kFoundInf]) || !arguments[kMaxSquares].toListRef().empty())
    return std::nullopt;
  // There the GPU rounds an element one way or another by its index.
  if (!is_decoupled && arguments[kDecay].toDouble() != 0) return std::nullopt;
  const c10::ScalarType dtype = arguments[0].toListRef()[0].toTensor().scalar_type();
  if (dtype != c10::kFloat && dtype != c10::kBFloat16 && dtype != c10::kHalf) return std::nullopt;
  for (const c10::IValue& list : arguments.first(kLists)) {
    for (const c10::IValue& item : list.toListRef()) {
      if (item.toTensor().scalar_type() != dtype || !item.toTensor().is_non_overlapping_and_dense())
        return std::nullopt;
    }
  }
  const auto is_step = [](const c10::IValue& item) {
    return item.toTensor().scalar_type() == c10::kFloat && item.toTensor().dim() == 0 && item.toTensor().is_cuda();
  };
  if (!std::ranges::all_of(arguments[kSteps].toListRef(), is_step)) return std::nullopt;
  const auto number = [&](Slot slot) { return static_cast<float>(arguments[slot].toDouble()); };
  return AdamSettings{dtype,
                      number(kRate),
                      number(kBeta1),
                      number(kBeta2),
                      number(kDecay),
                      number(kEps),
                      arguments[kMaximize].toBool()};
}

// Both betas to the power of each step, side by side. The device finds them, since the host's pow rounds another way.
at::Tensor powers_of(std::span<const c10::IValue> arguments) {
  const at::Tensor steps = at::stack(arguments[kSteps].toTensorVector());
  return at::stack({at::pow(arguments[kBeta1].toDouble(), steps), at::pow(arguments[kBeta2].toDouble(), steps)}, 1);
}

// Another release of PyTorch, or another card, may have another formula. Large rates bring each rounding into view.
bool gives_the_same_bits(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments,
                         FusedAdamOnHost::Run run) {
  constexpr int64_t kSamples = 1 << 15;
  std::vector<c10::IValue> trial(arguments.begin(), arguments.end());
  const at::Tensor& like = arguments[0].toListRef()[0].toTensor();
  std::minstd_rand random;
  std::vector<float> numbers(kSamples);
  std::array<at::Tensor, kLists> on_host;
  for (size_t list = 0; list < kLists; ++list) {
    for (float& number : numbers) {
      const float fraction = std::uniform_real_distribution<float>(list + 1 == kLists ? 0 : -1, 1)(random);
      number = std::ldexp(fraction, -static_cast<int>(random() % (random() % 8 == 0 ? 140 : 4)));
    }
    on_host.at(list) = at::from_blob(numbers.data(), {kSamples}).to(like.scalar_type(), false, true);
    trial[list] = std::vector{on_host.at(list).to(like.device(), like.scalar_type(), false, true)};
  }
  trial[kSteps] = std::vector{arguments[kSteps].toListRef()[0].toTensor().clone().fill_(7)};
  trial[kRate] = 0.7;
  trial[kBeta1] = 0.9;
  trial[kBeta2] = 0.99;
  if (arguments[kDecay].toDouble() != 0) trial[kDecay] = 0.3;
  const at::Tensor powers = powers_of(trial).cpu();
  run(trial);

  const auto bytes = [&](size_t list) { return static_cast<std::byte*>(on_host.at(list).data_ptr()); };
  const AdamItem item{
      bytes(0), bytes(1), bytes(2), bytes(3), kSamples, powers[0][0].item<float>(), powers[0][1].item<float>()};
  update_on_host(settings_of(schema, trial).value(), {&item, 1}, 1);
  for (size_t list = 0; list < kLists; ++list) {
    if (!trial[list].toListRef()[0].toTensor().cpu().view(c10::kByte).equal(on_host.at(list).view(c10::kByte)))
      return false;
  }
  return true;
}

class AdamPart final : public HostKernel {
 public:
  AdamPart(const AdamSettings& settings, size_t first, size_t count)
      : settings_(settings), first_(first), count_(count) {}

  void run(std::span<const Bytes> operands, const std::byte* extra) const override {
    const auto* powers = reinterpret_cast<const float*>(extra) + 2 * first_;
    std::vector<AdamItem> items;
    for (size_t i = 0; i < count_; ++i) {
      const auto bytes = [&](size_t list) { return operands[list * count_ + i].first; };
      items.push_back({bytes(0), bytes(1), bytes(2), bytes(3), operands[i].count, powers[2 * i], powers[2 * i + 1]});
    }
    update_on_host(settings_, items, threads_);
  }

 private:
  AdamSettings settings_;
  size_t first_;
  size_t count_;
  int threads_ = at::get_num_threads() - 1;  // the program's own thread goes on launching kernels
};

}  // namespace

std::optional<FusedAdamOnHost> FusedAdamOnHost::of(const c10::FunctionSchema& schema,
                                                   std::span<const c10::IValue> arguments, Run run) try {
  const std::optional<AdamSettings> settings = settings_of(schema, arguments);
  if (!settings) return std::nullopt;
  using Kind = std::tuple<c10::DeviceIndex, std::string, c10::ScalarType, bool, bool>;
  const Kind kind(arguments[0].toListRef()[0].toTensor().device().index(), schema.name(), settings->dtype,
                  settings->weight_decay != 0, settings->maximizes);
  // One for each thread, since the trial's ops may need Python's lock, and so must not run under another.
  thread_local std::map<Kind, bool> verdicts;
  if (!verdicts.contains(kind)) verdicts[kind] = gives_the_same_bits(schema, arguments, run);
  if (!verdicts[kind]) return std::nullopt;
  return FusedAdamOnHost(*settings, powers_of(arguments));
} catch (...) {
  return std::nullopt;  // these small ops found no room, or the arguments are wrong, which the op itself will say
}

std::unique_ptr<HostKernel> FusedAdamOnHost::part(size_t first, size_t end) const {
  auto part = std::make_unique<AdamPart>(settings_, first, end - first);
  part->extra_input = powers_;
  return part;
}

}  // namespace remat::internal
