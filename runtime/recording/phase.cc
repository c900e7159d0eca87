#include <remat/runtime/recording/phase.h>

#include <remat/base/bytes.h>
#include <remat/device/hardware.h>
#include <remat/runtime/inspect/peak_watch.h>
#include <remat/runtime/tensor/context.h>

#include <absl/strings/str_format.h>

#include <chrono>
#include <condition_variable>
#include <iostream>
#include <thread>

namespace remat {
namespace internal {

// The kernel keeps only the peak of the process's whole life, so a lower one has to be sampled.
class HostPeak {
 public:
  MemoryChange finish() {
    sampler_ = {};
    const ProcessMemory now = process_memory();
    const uint64_t record = now.peak_bytes > start_.peak_bytes ? now.peak_bytes : 0;
    return {start_.resident_bytes, now.resident_bytes, std::max({sampled_, now.resident_bytes, record})};
  }

 private:
  void sample(const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    while (!stopped.wait_for(lock, stop, std::chrono::milliseconds(10), [&] { return stop.stop_requested(); })) {
      sampled_ = std::max(sampled_, process_memory().resident_bytes);
    }
  }

  ProcessMemory start_ = process_memory();
  uint64_t sampled_ = start_.resident_bytes;
  std::jthread sampler_{[this](const std::stop_token& stop) { sample(stop); }};
};

}  // namespace internal

namespace {

std::string describe_change(const MemoryChange& change) {
  const int64_t difference = change.difference_bytes();
  return absl::StrFormat("%s to %s (%s%s), peak %s", format_bytes(change.before_bytes),
                         format_bytes(change.after_bytes), difference < 0 ? "-" : "+",
                         format_bytes(static_cast<size_t>(std::abs(difference))), format_bytes(change.peak_bytes));
}

}  // namespace

class Phase::Meter {
 public:
  explicit Meter(Device device) : context_(internal::Context::of(device)) {
    const auto lock = context_->lock();
    context_->backend().wait();
    device_before_ = context_->engine().arena().used_bytes();
    watch_.emplace(context_->engine());
    start_ = std::chrono::steady_clock::now();
  }
  ~Meter() {
    const std::lock_guard lock(context_->mutex());
    watch_.reset();
  }

  void finish(PhaseReport& report) {
    const auto lock = context_->lock();
    report.device = {device_before_, context_->engine().arena().used_bytes(), watch_->peak_bytes()};
    context_->backend().wait();
    report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    report.host = host_.finish();
  }

 private:
  std::shared_ptr<internal::Context> context_;
  internal::HostPeak host_;
  size_t device_before_ = 0;
  std::optional<internal::PeakWatch> watch_;
  std::chrono::steady_clock::time_point start_;
};

Phase::Phase(std::string name, Device device)
    : meter_(std::make_unique<Meter>(device)), exceptions_in_flight_(std::uncaught_exceptions()) {
  report_.name = std::move(name);
}

Phase::~Phase() {
  if (!meter_) return;
  try {
    finish();
    if (std::uncaught_exceptions() == exceptions_in_flight_) std::cout << report_ << std::flush;
  } catch (const std::exception& error) {
    std::cerr << "remat: warning: the phase " << report_.name << " has no report: " << error.what() << '\n';
  }
}

PhaseReport Phase::finish() {
  if (meter_) std::exchange(meter_, nullptr)->finish(report_);
  return report_;
}

std::ostream& operator<<(std::ostream& out, const PhaseReport& report) {
  return out << absl::StrFormat("%s: %.2f s; device %s; host %s\n", report.name, report.seconds,
                                describe_change(report.device), describe_change(report.host));
}

}  // namespace remat
