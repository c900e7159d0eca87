#include <remat/runtime/inspect/profile.h>

#include <remat/base/bytes.h>
#include <remat/base/check.h>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <algorithm>

namespace remat {
namespace {

using Cells = std::vector<std::string>;

// `alignment` has an l or an r for each column.
void print_table(std::ostream& out, std::string_view alignment, const std::vector<Cells>& table) {
  std::vector<size_t> widths(alignment.size());
  for (const Cells& cells : table) {
    for (size_t i = 0; i < cells.size(); ++i) widths[i] = std::max(widths[i], cells[i].size());
  }
  out << '\n';
  for (const Cells& cells : table) {
    std::string line;
    for (size_t i = 0; i < cells.size(); ++i) {
      line += absl::StrFormat("  %*s", static_cast<int>(widths[i]) * (alignment[i] == 'l' ? -1 : 1), cells[i]);
    }
    out << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
  }
}

Cells cells_of(const ProfileRow& row, const std::string& pass) {
  using std::to_string;
  const std::string shapes =
      row.outputs.empty() ? "" : absl::StrJoin(row.inputs, " ") + " -> " + absl::StrJoin(row.outputs, " ");
  return {row.name,
          row.type,
          pass,
          to_string(row.requested.total()),
          to_string(row.aligned_bytes),
          to_string(row.workspace_bytes),
          to_string(row.running_total_bytes),
          to_string(row.at_peak.total()),
          to_string(row.evictions),
          absl::StrFormat("%.3f", static_cast<double>(row.recompute_ns) / 1e6),
          shapes};
}

}  // namespace

const ProfileRow& Profile::module(const std::string& name, Pass pass) const {
  const auto found = std::find_if(modules.begin(), modules.end(),
                                  [&](const ProfileRow& row) { return row.name == name && row.pass == pass; });
  internal::require(found != modules.end(), "the profile has no ", internal::pass_name(pass), " row for a module \"",
                    name, "\"");
  return *found;
}

std::ostream& operator<<(std::ostream& out, const Profile& profile) {
  out << "Profile of " << profile.device << ": peak " << format_bytes(profile.peak_bytes())
      << (profile.budget_bytes ? " of " + format_bytes(*profile.budget_bytes) : "") << ". Sizes below are in bytes.\n";
  if (profile.host) {
    out << "On the host: peak " << format_bytes(profile.host->host_peak_bytes) << ", "
        << format_bytes(profile.host->offloaded_bytes) << " sent, " << format_bytes(profile.host->reloaded_bytes)
        << " fetched, " << static_cast<double>(profile.host->stall_ns) / 1e6 << " ms of stalls.\n";
  }
  std::vector<Cells> table{{"module", "type", "pass", "asked for", "aligned", "workspace", "running total",
                            "at the peak", "evictions", "recompute ms", "shapes"}};
  for (const ProfileRow& row : profile.modules) table.push_back(cells_of(row, internal::pass_name(row.pass)));
  table.push_back(cells_of(profile.total, ""));
  print_table(out, "lllrrrrrrrl", table);

  table = {{"kind", "at the peak"}};
  for (size_t kind = 0; kind < internal::kMemoryKinds; ++kind) {
    table.push_back(
        {internal::kind_name(static_cast<MemoryKind>(kind)), std::to_string(profile.total.at_peak.bytes[kind])});
  }
  table.push_back({"total", std::to_string(profile.peak_bytes())});
  print_table(out, "lr", table);

  table = {{"largest at the peak", "pass", "op", "kind", "shape", "bytes"}};
  for (const TensorAtPeak& tensor : profile.largest_at_peak) {
    table.push_back({tensor.module, internal::pass_name(tensor.pass), tensor.op, internal::kind_name(tensor.kind),
                     tensor.shape, std::to_string(tensor.bytes)});
  }
  print_table(out, "lllllr", table);
  return out;
}

}  // namespace remat
