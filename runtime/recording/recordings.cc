#include <remat/runtime/recording/recordings.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <atomic>
#include <list>

namespace remat::internal {
namespace {

// It lists the devices with a recording. Its mutex is taken after a device's. An entry is taken out while it is used.
struct Recorded {
  std::mutex mutex;
  std::list<Recordings> devices;
  std::atomic<int> profiles = 0;
};

// Never destroyed, like the contexts that it refers to.
Recorded& recorded() {
  static auto* const instance = new Recorded;
  return *instance;
}

int profiles_in(const Recordings& recordings) { return recordings.profiler ? 1 : 0; }

template <class Predicate>
std::list<Recordings> take_out(Predicate is_wanted) {
  const std::lock_guard lock(recorded().mutex);
  std::list<Recordings> taken;
  for (auto next = recorded().devices.begin(); next != recorded().devices.end();) {
    const auto entry = next++;
    if (is_wanted(*entry)) taken.splice(taken.end(), recorded().devices, entry);
  }
  return taken;
}

// A dry run may end with a recording that nobody can stop any more.
void forget_abandoned() {
  for (const Recordings& abandoned : take_out([](const Recordings& entry) { return entry.context.use_count() == 1; }))
    recorded().profiles -= profiles_in(abandoned);
}

}  // namespace

void with_recordings(Device device, absl::FunctionRef<void(Recordings&)> action) {
  forget_abandoned();
  const std::shared_ptr<Context> context = Context::of(device);
  const auto device_lock = context->lock();
  std::list<Recordings> own = take_out([&](const Recordings& entry) { return entry.context == context; });
  Recordings& recordings = own.empty() ? own.emplace_back(Recordings{context}) : own.front();
  const absl::Cleanup put_back = [&, before = profiles_in(recordings)] {
    recorded().profiles += profiles_in(recordings) - before;
    const std::lock_guard lock(recorded().mutex);
    if (recordings.trace || recordings.profiler) recorded().devices.splice(recorded().devices.end(), own);
  };
  action(recordings);
}

bool any_profile_is_running() { return recorded().profiles.load(std::memory_order_relaxed) > 0; }

TraceRecorder::CostOf settled_costs(Context& context) { return context.ledger().settled_costs(context.backend()); }

std::optional<Forecast> forecast_of(const TraceRecorder& recorder, Context& context) {
  const auto trace = std::make_shared<Trace>(recorder.trace(settled_costs(context)));
  if (trace->op_count() == 0) return std::nullopt;
  return Forecast(trace, context.policy().name_for_replay(), context.engine().host().budget());
}

}  // namespace remat::internal
