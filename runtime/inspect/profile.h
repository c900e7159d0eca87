// Where the memory and the time of a stretch of ops went, by module and by op.
#pragma once

#include <remat/runtime/account/origin.h>
#include <remat/runtime/trace/forecast.h>

#include <array>
#include <numeric>

namespace remat {

namespace internal {
struct Timeline;
}

struct BytesByKind {
  std::array<uint64_t, internal::kMemoryKinds> bytes{};

  uint64_t operator[](MemoryKind kind) const { return bytes[static_cast<size_t>(kind)]; }
  uint64_t& operator[](MemoryKind kind) { return bytes[static_cast<size_t>(kind)]; }
  uint64_t total() const { return std::accumulate(bytes.begin(), bytes.end(), uint64_t{0}); }
};

// One module in one pass, without its children; or one op. Times are estimates from sampled runs.
struct ProfileRow {
  std::string name;
  std::string type;  // a module's
  Pass pass = Pass::kForward;
  // A module's in its last call, as in "float32[1, 100]". Those of a backward pass are gradients.
  std::vector<std::string> inputs, outputs;

  // Of new tensors. Neither workspaces nor recomputations count in these three.
  BytesByKind requested;
  uint64_t aligned_bytes = 0;
  uint64_t running_total_bytes = 0;  // aligned, of this row and those before it
  uint64_t workspace_bytes = 0;      // of all first runs together
  BytesByKind at_peak;               // aligned

  uint64_t runs = 0;
  uint64_t compute_ns = 0;
  uint64_t evictions = 0;
  uint64_t evicted_bytes = 0;
  uint64_t recomputations = 0;
  uint64_t recompute_ns = 0;
};

struct TensorAtPeak {
  std::string module;
  Pass pass;
  std::string op;
  MemoryKind kind;
  std::string shape;  // empty if unknown
  uint64_t bytes;
};

// What went between the device and the host.
struct HostTraffic {
  uint64_t host_peak_bytes = 0;
  uint64_t offloaded_bytes = 0;
  uint64_t reloaded_bytes = 0;
  uint64_t stall_ns = 0;
};

struct Profile {
  std::string device;
  std::string policy;
  std::optional<size_t> budget_bytes;

  // Each list is in the order of first use, and adds up to the total.
  std::vector<ProfileRow> modules;
  std::vector<ProfileRow> ops;
  ProfileRow total;
  std::vector<TensorAtPeak> largest_at_peak;  // up to 20

  // The same ops at other budgets; nothing if there were too many to keep.
  std::optional<Forecast> forecast;
  std::shared_ptr<const internal::Timeline> timeline;
  std::optional<HostTraffic> host;  // nothing with no host budget

  uint64_t peak_bytes() const { return total.at_peak.total(); }
  // Throws if there is no such row.
  const ProfileRow& module(const std::string& name, Pass pass = Pass::kForward) const;
  std::string to_json() const;
};

// Tables for people to read.
std::ostream& operator<<(std::ostream& out, const Profile& profile);

// One HTML page that needs no network. Its sweep of budgets takes some seconds.
void save_report(const Profile& profile, const std::string& path, const std::string& title = "");
// Trace Event JSON, which Perfetto and chrome://tracing open.
void save_timeline(const Profile& profile, const std::string& path);

}  // namespace remat
