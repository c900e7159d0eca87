// A profile's timeline in the Trace Event Format.
#include <remat/base/atomic_file.h>
#include <remat/base/check.h>
#include <remat/runtime/inspect/profile_json.h>
#include <remat/runtime/inspect/timeline.h>

#include <map>

namespace remat {
namespace {

using internal::Timeline;

class TraceEvents {
 public:
  explicit TraceEvents(const Profile& profile) : profile_(profile), timeline_(*profile.timeline) {
    add({{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", "remat on " + profile.device}}}}, kModules);
    for (const auto& [track, name] : {std::pair(kModules, "modules"),
                                      {kOps, "ops"},
                                      {kRecomputations, "recomputations"},
                                      {kEvictions, "evictions"}}) {
      add({{"ph", "M"}, {"name", "thread_name"}, {"args", {{"name", name}}}}, track);
    }
    add_runs();
    add_memory();
    if (profile.host) add_host();
  }

  std::string text() const { return "{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n" + events_ + "\n]}\n"; }

 private:
  enum Track { kModules = 1, kOps, kRecomputations, kEvictions, kSends, kFetches, kStalls };

  static double microseconds(uint64_t ns) { return static_cast<double>(ns) / 1e3; }

  void add(nlohmann::ordered_json event, Track track) {
    event.update({{"pid", 1}, {"tid", track}});
    events_ += (events_.empty() ? "" : ",\n") + internal::json_text(event);
  }

  void add_slice(const std::string& name, uint32_t module_row, uint64_t begin_ns, uint64_t end_ns, Track track) {
    const ProfileRow& module = profile_.modules[module_row];
    add({{"ph", "X"},
         {"name", name},
         {"ts", microseconds(begin_ns)},
         {"dur", microseconds(end_ns - begin_ns)},
         {"args", {{"module", module.name}, {"pass", internal::pass_name(module.pass)}}}},
        track);
  }

  // A module's slice includes the recomputations that it waited for.
  void add_runs() {
    uint64_t module_begin_ns = 0;
    const Timeline::Run* last_first_run = nullptr;
    const auto end_module = [&] {
      const uint32_t row = last_first_run->module_row;
      add_slice(profile_.modules[row].name, row, module_begin_ns, last_first_run->end_ns, kModules);
      module_begin_ns = last_first_run->end_ns;
    };
    for (const Timeline::Run& run : timeline_.runs) {
      add_slice(profile_.ops[run.op_row].name, run.module_row, run.begin_ns, run.end_ns,
                run.is_recomputation ? kRecomputations : kOps);
      if (run.is_recomputation) continue;
      if (last_first_run != nullptr && last_first_run->module_row != run.module_row) end_module();
      last_first_run = &run;
    }
    if (last_first_run != nullptr) end_module();
  }

  void add_memory() {
    std::map<uint64_t, BytesByKind> changes;  // modulo 2^64
    for (const Timeline::Stay& stay : timeline_.stays) {
      const Timeline::Tenancy& tensor = timeline_.tenancies[stay.tenancy];
      changes[stay.begin_ns][tensor.kind] += tensor.bytes;
      changes[stay.end_ns][tensor.kind] -= tensor.bytes;
      if (!stay.ends_in_eviction) continue;
      add({{"ph", "i"},
           {"s", "t"},
           {"name", "evict " + profile_.ops[tensor.op_row].name},
           {"ts", microseconds(stay.end_ns)},
           {"args", {{"module", profile_.modules[tensor.module_row].name}, {"bytes", tensor.bytes}}}},
          kEvictions);
    }
    BytesByKind held;
    for (const auto& [ns, change] : changes) {
      nlohmann::ordered_json counters;
      for (size_t kind = 0; kind < internal::kMemoryKinds; ++kind) {
        held.bytes[kind] += change.bytes[kind];
        if (change.bytes[kind] != 0) counters[internal::kind_name(static_cast<MemoryKind>(kind))] = held.bytes[kind];
      }
      counters["total"] = held.total();
      add({{"ph", "C"}, {"name", "bytes"}, {"ts", microseconds(ns)}, {"args", counters}}, kModules);
    }
  }

  void add_host() {
    const auto add_track = [&](const char* name, const std::vector<Timeline::Span>& spans, Track track) {
      add({{"ph", "M"}, {"name", "thread_name"}, {"args", {{"name", name}}}}, track);
      for (const auto& [begin_ns, end_ns] : spans)
        add({{"ph", "X"}, {"name", name}, {"ts", microseconds(begin_ns)}, {"dur", microseconds(end_ns - begin_ns)}},
            track);
    };
    add_track("to the host", timeline_.sends, kSends);
    add_track("from the host", timeline_.fetches, kFetches);
    add_track("stalls", timeline_.stalls, kStalls);
    for (const auto& [ns, bytes] : timeline_.host_levels)
      add({{"ph", "C"}, {"name", "on the host"}, {"ts", microseconds(ns)}, {"args", {{"bytes", bytes}}}}, kModules);
  }

  const Profile& profile_;
  const Timeline& timeline_;
  std::string events_;
};

}  // namespace

void save_timeline(const Profile& profile, const std::string& path) {
  internal::require(profile.timeline != nullptr,
                    "save_timeline: the profile is empty; it must come from stop_profile()");
  internal::AtomicFile file(path);
  file.write(TraceEvents(profile).text());
  file.commit();
}

}  // namespace remat
