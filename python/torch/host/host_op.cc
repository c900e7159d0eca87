#include <remat/python/torch/host/host_op.h>

#include <remat/python/torch/host/float_formats.h>

#include <ATen/ops/from_blob.h>

#include <atomic>
#include <cfenv>
#include <map>
#include <random>

namespace remat::internal {
namespace {

const at::Tensor& first_tensor(const c10::IValue& list) { return list.toListRef()[0].toTensor(); }

// Most are near 1, and the rest reach down to the subnormals.
at::Tensor samples(std::minstd_rand& random, c10::ScalarType dtype, bool has_signs) {
  constexpr int64_t kSamples = 1 << 15;
  std::vector<float> numbers(kSamples);
  for (float& number : numbers) {
    const float fraction = std::uniform_real_distribution<float>(has_signs ? -1 : 0, 1)(random);
    number = std::ldexp(fraction, -static_cast<int>(random() % (random() % 8 == 0 ? 140 : 4)));
  }
  return at::from_blob(numbers.data(), {kSamples}).to(dtype, false, true);
}

}  // namespace

std::optional<HostOp> host_op_for(const ListCall& call) try {
  std::optional<HostOp> op = fused_adam_on_host(call);
  return op ? op : scaling_on_host(call);
} catch (...) {
  return std::nullopt;  // the small ops found no room, or the arguments are wrong, which the op itself will say
}

std::optional<c10::ScalarType> common_format(std::span<const c10::IValue> lists) {
  const c10::ScalarType dtype = first_tensor(lists[0]).scalar_type();
  for (const c10::IValue& list : lists) {
    for (const c10::IValue& item : list.toListRef()) {
      const at::Tensor& tensor = item.toTensor();
      if (!tensor.is_cuda() || tensor.scalar_type() != dtype || !tensor.is_non_overlapping_and_dense())
        return std::nullopt;
    }
  }
  return has_format(dtype) ? std::optional(dtype) : std::nullopt;
}

bool gives_the_same_bits(const ListCall& call, size_t lists, int variant,
                         absl::FunctionRef<std::unique_ptr<HostKernel>(std::span<c10::IValue>)> set_up) {
  const at::Tensor& like = first_tensor(call.arguments[0]);
  const std::tuple kind(call.schema.name(), like.device().index(), like.scalar_type(), variant);
  // One for each thread, since the trial's ops may need Python's lock, and so must not run under another.
  thread_local std::map<decltype(kind), bool> verdicts;
  if (const auto known = verdicts.find(kind); known != verdicts.end()) return known->second;

  std::vector<c10::IValue> trial(call.arguments.begin(), call.arguments.end());
  std::minstd_rand random;
  std::vector<at::Tensor> on_host;
  std::vector<HostKernel::Bytes> operands;
  for (size_t list = 0; list < lists; ++list) {
    constexpr size_t kSquares = 3;  // Adam takes their roots
    const at::Tensor& each = on_host.emplace_back(samples(random, like.scalar_type(), list != kSquares));
    operands.push_back({static_cast<std::byte*>(each.data_ptr()), each.numel()});
    trial[list] = std::vector{each.to(like.device(), like.scalar_type(), false, true)};
  }
  const std::unique_ptr<HostKernel> kernel = set_up(trial);
  const at::Tensor extra = kernel->extra_input.cpu();
  call.run(trial);
  kernel->run(operands, static_cast<const std::byte*>(extra.const_data_ptr()));
  bool agrees = true;
  for (size_t list = 0; list < lists; ++list)
    agrees = agrees && first_tensor(trial[list]).cpu().view(c10::kByte).equal(on_host[list].view(c10::kByte));
  return verdicts[kind] = agrees;
}

void for_each_chunk(std::span<const HostKernel::Bytes> tensors, [[maybe_unused]] int threads,
                    absl::FunctionRef<void(size_t, int64_t, int)> run) noexcept {
  constexpr int64_t kChunk = 1 << 15;  // elements
  // Chunks are numbered through all tensors. A thread's numbers only rise, so it needs no table to find their tensors.
  std::atomic<int64_t> next = 0;
#pragma omp parallel num_threads(std::max(threads, 1))
  {
    std::fenv_t before;
    std::fegetenv(&before);
    std::fesetenv(FE_DFL_ENV);  // Rounds to nearest, keeps subnormals and masks traps.
    int64_t chunk = next++, first = 0;
    for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      const int64_t count = tensors[tensor].count;
      const int64_t end = first + (count + kChunk - 1) / kChunk;
      for (; chunk < end; chunk = next++) {
        const int64_t begin = (chunk - first) * kChunk;
        run(tensor, begin, static_cast<int>(std::min(kChunk, count - begin)));
      }
      first = end;
    }
    std::fesetenv(&before);
  }
}

}  // namespace remat::internal
