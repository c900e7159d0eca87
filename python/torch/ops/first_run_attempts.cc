// How much room a kernel is given before it starts, and what is tried when that was too little.
//
// Its operands cannot move while it runs, and may leave no hole for what it asks. Told of that beforehand, the engine
// can make one. A forecast may also ask for too much, since results and temporaries need not all exist at once.
//
// While the program fits the budget, nothing may be evicted. So a kernel that finds no hole then starts again in a
// larger one, and a kernel that cannot start again gets a hole on a guess.
#include <remat/python/torch/ops/first_run.h>

#include <remat/base/hash.h>
#include <remat/python/torch/fusion/terms.h>

#include <algorithm>

namespace remat::internal {
namespace {

constexpr int kMostAttempts = 64;

double count_flops(const Kernel& kernel) {
  const auto& operands = kernel.operands;
  if (kernel.arithmetic == Arithmetic::kSlight || operands.size() < 2) return 0;
  const size_t first = kernel.arithmetic == Arithmetic::kProduct ? first_factor(kernel) : 0;
  const c10::TensorImpl& a = *operands[first].tensor;
  const c10::TensorImpl& b = *operands[first + 1].tensor;
  if (a.dim() < 2 || b.dim() < 2 || a.numel() == 0) return 0;
  const auto elements = static_cast<double>(a.numel());
  if (kernel.arithmetic == Arithmetic::kProduct) return 2 * elements * static_cast<double>(b.size(-1));
  if (kernel.arithmetic == Arithmetic::kAttention) return 4 * elements * static_cast<double>(b.size(-2));
  return 2 * elements * static_cast<double>(b.numel()) / static_cast<double>(a.size(1));
}

}  // namespace

double modelled_ns(const Kernel& kernel, const Throughput& rates) {
  double bytes = 0;
  for (const Operand& operand : kernel.operands)
    bytes += static_cast<double>(operand.tensor->numel()) * static_cast<double>(operand.tensor->itemsize());
  constexpr double kWithResults = 1.5;
  return rates.launch_ns +
         std::max(kWithResults * bytes / rates.bytes_per_ns, count_flops(kernel) / rates.flops_per_ns);
}

KernelProfile& FirstRun::find_profile() {
  auto family = reinterpret_cast<uintptr_t>(kernel_.name);
  uint64_t sizes = kernel_.settings;
  for (const Operand& operand : kernel_.operands) {
    const c10::TensorImpl& tensor = *operand.tensor;
    family = mix(mix(family, tensor.dtype().toScalarType()), tensor.dim());
    for (const int64_t size : tensor.sizes()) sizes = mix(sizes, size);
    for (const int64_t stride : tensor.strides()) sizes = mix(sizes, stride);
  }
  const uint64_t signature = mix(family, sizes);
  if (KernelProfile* known = arena_.kernel_profiles().find(signature)) return *known;
  return arena_.kernel_profiles().add(kernel_.name, signature, family,
                                      modelled_ns(kernel_, arena_.backend().throughput()));
}

// Where nothing is known, a kernel that can start again will tell what it needs.
size_t FirstRun::expected_bytes() const {
  if (profile_->pattern) return profile_->pattern->total_bytes();
  const bool may_be_final = std::ranges::any_of(kernel_.operands, writes, &Operand::access);
  return may_be_final && profile_->family->may_allocate ? likely_allocations(kernel_) : 0;
}

Values FirstRun::execute_with_retries() {
  prepare_first_attempt();
  for (int attempt = 1;; ++attempt) {
    try {
      return try_execute();
    } catch (const NoHole&) {
      prepare_larger_hole();
    } catch (const OutOfMemory&) {
      const bool is_final =
          attempt >= kMostAttempts || (has_begun_ && updates_for_good_) || arena_.engine().failure_was_planted();
      if (is_final || !prepare_after_shortage()) throw;
    }
  }
}

void FirstRun::prepare_first_attempt() {
  may_drop_forecast_ = is_forecast_ = profile_->pattern.has_value();
  forecast_ = is_forecast_ ? *profile_->pattern : profile_->family->pattern;
  if (arena_.engine().is_over_budget()) return;
  Engine& engine = arena_.engine();
  size_t bytes = forecast_.total_bytes();
  const Arena& blocks = engine.arena();
  if (engine.live_bytes() + bytes > blocks.capacity() || (blocks.has_anchors() && !can_open_hole(blocks, bytes)))
    may_drop_forecast_ = is_forecast_ = false;
  const auto can_start_again = [](const Buffer& buffer) {
    return !writes(buffer.access) || buffer.is_out || buffer.access == Access::kOverwrite;
  };
  const bool is_restartable = std::ranges::all_of(buffers_, can_start_again);
  if (is_restartable) when_full_ = WhenFull::kFail;
  if (std::ranges::none_of(buffers_, writes, &Buffer::access)) return;
  if (!is_restartable && !is_forecast_ && profile_->family->may_allocate)
    bytes = std::max(bytes, likely_allocations(kernel_));
  // This may end the lineage of what it writes, which must be known before the call is put together.
  engine.open_spare_hole(bytes);
  if (is_restartable || bytes == 0 || find_why_no_lineage() == nullptr) return;
  // The copies that keep the old bytes for recipes must not take that hole.
  arrange_without_lineage();
  engine.make_writable(state_);
  engine.open_spare_hole(bytes);
}

// Each such hole is twice as large as what is known, so that a kernel with many requests starts few times.
void FirstRun::prepare_larger_hole() {
  const size_t needed = until_failure_.workspace_bytes;
  if (arena_.fuser().has_terms()) settle_terms_but_copies(arena_, kernel_, needed);
  const size_t spare = spare_bytes(needed);
  if (!std::exchange(got_further_, false) || needed > spare) when_full_ = WhenFull::kEvict;
  ask_for_hole(std::max(needed, std::min(2 * needed, spare)));
  arena_.engine().open_spare_hole(forecast_.workspace_bytes);
  may_drop_forecast_ = true;
}

bool FirstRun::prepare_after_shortage() {
  if (arena_.take_over_freed_memory()) return true;
  if (when_full_ == WhenFull::kLetLibraryChoose) return false;
  when_full_ = WhenFull::kEvict;
  if (std::exchange(got_further_, false)) {
    ask_for_hole(until_failure_.workspace_bytes);
    return true;
  }
  if (!std::exchange(may_drop_forecast_, false)) {
    if (!kernel_.uses_cudnn_convolution) return false;
    when_full_ = WhenFull::kLetLibraryChoose;
  }
  until_failure_.temporaries.clear();
  known_requests_ = 0;
  ask_for_hole(0);
  return true;
}

void FirstRun::ask_for_hole(size_t bytes) {
  is_forecast_ = bytes > 0;
  forecast_ = until_failure_;
  forecast_.workspace_bytes = bytes;
}

// The largest hole that the engine can open with nothing evicted. Between anchors that is not known, so it is taken
// to be enough for `needed`.
size_t FirstRun::spare_bytes(size_t needed) const {
  const Engine& engine = arena_.engine();
  const Arena& blocks = engine.arena();
  const size_t spare = blocks.capacity() - std::min(engine.live_bytes(), blocks.capacity());
  return blocks.has_anchors() ? std::min(spare, std::max(blocks.joinable_bytes(), needed)) : spare;
}

}  // namespace remat::internal
