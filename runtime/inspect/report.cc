// Fills the page in page/ with a profile. Users' text reaches it only as JSON, which its scripts show as text.
#include <remat/base/atomic_file.h>
#include <remat/base/check.h>
#include <remat/runtime/inspect/profile_json.h>
#include <remat/runtime/inspect/timeline.h>

#include <absl/strings/str_replace.h>

#include <map>

namespace remat {
namespace {

#include "report_page.inc"

using nlohmann::ordered_json;

// With no budget, blocks lie at both ends of a vast range. This leaves out each unused stretch larger than
// `longest_gap`.
class AddressMap {
 public:
  AddressMap(const internal::Timeline& timeline, size_t longest_gap) {
    std::map<size_t, size_t> ends;
    for (const internal::Timeline::Stay& stay : timeline.stays) {
      ends[stay.offset] = std::max(ends[stay.offset], stay.offset + timeline.tenancies[stay.tenancy].bytes);
    }
    size_t reached = 0;
    size_t left_out = 0;
    for (const auto& [begin, end] : ends) {
      if (begin > reached + longest_gap) left_out_from_[begin] = left_out += begin - reached;
      reached = std::max(reached, end);
    }
  }

  size_t operator()(size_t offset) const { return offset - std::prev(left_out_from_.upper_bound(offset))->second; }

 private:
  std::map<size_t, size_t> left_out_from_{{0, 0}};
};

ordered_json timeline_json(const Profile& profile) {
  const internal::Timeline& timeline = *profile.timeline;
  const AddressMap address(timeline, std::max<size_t>(profile.budget_bytes.value_or(0), profile.peak_bytes()));
  ordered_json stays = ordered_json::array();
  for (const internal::Timeline::Stay& stay : timeline.stays) {
    const internal::Timeline::Tenancy& tensor = timeline.tenancies[stay.tenancy];
    stays.push_back({stay.begin_ns, stay.end_ns, address(stay.offset), tensor.bytes, tensor.kind, tensor.module_row,
                     tensor.op_row, tensor.shape, stay.ends_in_eviction ? 1 : 0});
  }
  ordered_json runs = ordered_json::array();
  for (const internal::Timeline::Run& run : timeline.runs) {
    runs.push_back({run.begin_ns, run.end_ns, run.module_row, run.op_row, run.is_recomputation ? 1 : 0});
  }
  const auto spans = [](const std::vector<internal::Timeline::Span>& all) {
    ordered_json list = ordered_json::array();
    for (const internal::Timeline::Span& span : all) list.push_back({span.begin_ns, span.end_ns});
    return list;
  };
  ordered_json host_levels = ordered_json::array();
  for (const internal::Timeline::HostLevel& level : timeline.host_levels)
    host_levels.push_back({level.from_ns, level.bytes});
  return {{"end_ns", timeline.end_ns},
          {"is_cut", timeline.is_cut},
          {"shapes", timeline.shapes},
          {"stays", std::move(stays)},
          {"runs", std::move(runs)},
          {"sends", spans(timeline.sends)},
          {"fetches", spans(timeline.fetches)},
          {"stalls", spans(timeline.stalls)},
          {"host_levels", std::move(host_levels)}};
}

ordered_json forecast_json(const Forecast& forecast) {
  ordered_json costs = ordered_json::array();
  for (const BudgetCost& cost : forecast.sweep()) {
    if (cost.slowdown) costs.push_back({{"budget_bytes", cost.budget_bytes}, {"slowdown", *cost.slowdown}});
  }
  return {
      {"peak_bytes", forecast.peak_bytes()}, {"smallest_budget_bytes", forecast.smallest_budget()}, {"costs", costs}};
}

}  // namespace

void save_report(const Profile& profile, const std::string& path, const std::string& title) {
  internal::require(profile.timeline != nullptr, "save_report: the profile is empty; it must come from stop_profile()");
  internal::AtomicFile file(path);
  ordered_json data = internal::json_of(profile);
  data["title"] = title;
  data["timeline"] = timeline_json(profile);
  data["forecast"] = profile.forecast ? forecast_json(*profile.forecast) : ordered_json();
  const auto view = [](std::string_view text) { return absl::string_view(text.data(), text.size()); };
  // Without a "<", nothing in the data can end its element.
  file.write(absl::StrReplaceAll(view(kReportHtml),
                                 {{"/*style*/", view(kReportCss)},
                                  {"/*data*/", absl::StrReplaceAll(internal::json_text(data), {{"<", "\\u003c"}})},
                                  {"/*script*/", internal::concat(kChartsJs, kTablesJs, kReportJs)}}));
  file.commit();
}

}  // namespace remat
