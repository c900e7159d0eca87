#include <remat/runtime/inspect/profile_json.h>

namespace remat {
namespace internal {
namespace {

using nlohmann::ordered_json;

ordered_json by_kind(const BytesByKind& bytes) {
  ordered_json json;
  for (size_t kind = 0; kind < kMemoryKinds; ++kind) json[kind_name(static_cast<MemoryKind>(kind))] = bytes.bytes[kind];
  return json;
}

ordered_json row_json(const ProfileRow& row, bool is_module) {
  ordered_json json{{"name", row.name}};
  if (is_module)
    json.update({{"type", row.type}, {"pass", pass_name(row.pass)}, {"inputs", row.inputs}, {"outputs", row.outputs}});
  json.update({{"requested_bytes", row.requested.total()},
               {"aligned_bytes", row.aligned_bytes},
               {"running_total_bytes", row.running_total_bytes},
               {"workspace_bytes", row.workspace_bytes},
               {"at_peak_bytes", row.at_peak.total()},
               {"requested", by_kind(row.requested)},
               {"at_peak", by_kind(row.at_peak)},
               {"runs", row.runs},
               {"compute_ns", row.compute_ns},
               {"evictions", row.evictions},
               {"evicted_bytes", row.evicted_bytes},
               {"recomputations", row.recomputations},
               {"recompute_ns", row.recompute_ns}});
  return json;
}

}  // namespace

ordered_json json_of(const Profile& profile) {
  ordered_json json{{"format", "remat-profile"},
                    {"version", 1},
                    {"device", profile.device},
                    {"policy", profile.policy},
                    {"budget_bytes", profile.budget_bytes ? ordered_json(*profile.budget_bytes) : ordered_json()},
                    {"total", row_json(profile.total, false)}};
  if (profile.host) {
    json["host"] = {{"host_peak_bytes", profile.host->host_peak_bytes},
                    {"offloaded_bytes", profile.host->offloaded_bytes},
                    {"reloaded_bytes", profile.host->reloaded_bytes},
                    {"stall_ns", profile.host->stall_ns}};
  }
  for (const char* list : {"largest_at_peak", "modules", "ops"}) json[list] = ordered_json::array();
  for (const TensorAtPeak& tensor : profile.largest_at_peak) {
    json["largest_at_peak"].push_back({{"module", tensor.module},
                                       {"pass", pass_name(tensor.pass)},
                                       {"op", tensor.op},
                                       {"kind", kind_name(tensor.kind)},
                                       {"shape", tensor.shape},
                                       {"bytes", tensor.bytes}});
  }
  for (const ProfileRow& row : profile.modules) json["modules"].push_back(row_json(row, true));
  for (const ProfileRow& row : profile.ops) json["ops"].push_back(row_json(row, false));
  return json;
}

}  // namespace internal

std::string Profile::to_json() const { return internal::json_text(internal::json_of(*this), 2) + "\n"; }

}  // namespace remat
