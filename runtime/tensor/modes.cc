#include <remat/runtime/tensor/modes.h>

#include <remat/base/check.h>
#include <remat/runtime/tensor/random_draw.h>

#include <atomic>
#include <exception>
#include <mutex>

namespace remat {
namespace {

thread_local bool grad_enabled = true;
thread_local bool autocast_enabled = false;
thread_local DType autocast_dtype = kBFloat16;
std::atomic<bool> tf32_allowed = false;
std::mutex generator_mutex;
RngState generator;

}  // namespace

bool GradMode::is_enabled() { return grad_enabled; }
void GradMode::set_enabled(bool enabled) { grad_enabled = enabled; }

AutocastGuard::AutocastGuard(bool enabled) : AutocastGuard(autocast_dtype, enabled) {}

AutocastGuard::AutocastGuard(DType dtype, bool enabled) : previous_(autocast_enabled), previous_dtype_(autocast_dtype) {
  internal::require(!enabled || dtype == kBFloat16 || dtype == kFloat16,
                    "AutocastGuard: needs bfloat16 or float16, got ", dtype);
  autocast_enabled = enabled;
  if (enabled) autocast_dtype = dtype;
}

AutocastGuard::~AutocastGuard() {
  autocast_enabled = previous_;
  autocast_dtype = previous_dtype_;
}

bool is_autocast_enabled() { return autocast_enabled; }
DType get_autocast_dtype() { return autocast_dtype; }

void set_allow_tf32(bool allow) { tf32_allowed = allow; }
bool allow_tf32() { return tf32_allowed; }

void manual_seed(uint64_t seed) { set_rng_state({.seed = seed}); }

RngState get_rng_state() {
  const std::lock_guard lock(generator_mutex);
  return generator;
}

void set_rng_state(RngState state) {
  const std::lock_guard lock(generator_mutex);
  generator = state;
}

internal::RandomDraw::RandomDraw() : exceptions_in_flight_(std::uncaught_exceptions()) {
  const std::lock_guard lock(generator_mutex);
  state_ = generator;
  ++generator.counter;
}

internal::RandomDraw::~RandomDraw() {
  if (std::uncaught_exceptions() == exceptions_in_flight_) return;
  const std::lock_guard lock(generator_mutex);
  if (generator == RngState{state_.seed, state_.counter + 1}) generator = state_;
}

}  // namespace remat
