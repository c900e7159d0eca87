#include <remat/runtime/engine/prefetcher.h>

#include <algorithm>

namespace remat::internal {
namespace {

// Fetches are given this much more time than they need, since the ops' times are estimates.
constexpr double kFetchSlack = 1.25;

}  // namespace

void Prefetcher::look_ahead(double op_ns) {
  if (!evictor_.is_streaming()) return;
  const size_t coming_bytes = advisor_->coming_bytes().value_or(0);
  send_ahead(coming_bytes);
  fetch_ahead(op_ns, coming_bytes);
}

// The link is given enough to last through this op, and a part more. A part's bytes also stay free, since in a full
// arena each new block would need moves.
void Prefetcher::fetch_ahead(double op_ns, size_t coming_bytes) {
  const HostTier& host = residency_.host;
  const double lead_ns = op_ns + host.time_ns(Lane::kToDevice, residency_.part_bytes());
  while (host.backlog_ns(Lane::kToDevice) < lead_ns) {
    const std::optional<UseOrder::Item> next = next_fetch(lead_ns);
    if (!next) return;
    const size_t wanted = next->value->bytes + residency_.part_bytes() + coming_bytes;
    const size_t lacking = wanted - std::min(wanted, residency_.arena.free_bytes());
    // A victim that is needed only a little later would just trade places with it.
    if (!evictor_.try_to_free({.bytes = lacking, .idle_for_ns = 2 * next->idle_ns})) return;
    if (!placer_.try_to_fetch(next->value, PlacementHint::kWithLasting)) return;
  }
}

// The first absent value, if the fetches must start within `margin_ns` for each of them to be in time.
std::optional<UseOrder::Item> Prefetcher::next_fetch(double margin_ns) {
  UseOrder& order = residency_.order;
  if (version_ == order.version() && residency_.now_ns + margin_ns < first_start_ns_) return std::nullopt;
  std::optional<UseOrder::Item> first;
  double link_ns = residency_.host.backlog_ns(Lane::kToDevice);
  double spare_ns = kInfinity;
  order.visit_absent([&](const UseOrder::Item& item) {
    if (item.value->block != nullptr) return true;  // the running op writes it again, beside a sibling
    if (!first) first = item;
    link_ns += kFetchSlack * residency_.host.time_ns(Lane::kToDevice, item.value->bytes);
    spare_ns = std::min(spare_ns, item.idle_ns - link_ns);
    return spare_ns > margin_ns;
  });
  version_ = order.version();
  first_start_ns_ = residency_.now_ns + spare_ns;
  return spare_ns > margin_ns ? std::nullopt : first;
}

// Spare copies do not give way to these.
void Prefetcher::send_ahead(size_t coming_bytes) {
  HostTier& host = residency_.host;
  const size_t wanted = residency_.transit_bytes() + coming_bytes;
  size_t ready = residency_.arena.free_bytes();
  absl::InlinedVector<Value*, 8> dirty;
  residency_.order.visit_resident([&](const UseOrder::Item& item) {
    const Claim& claim = residency_.claims[*item.value];
    if (ready >= wanted || claim.pins > 0 || claim.urgency > 0) return ready < wanted;
    ready += item.value->bytes;
    // One that is needed again before its copy has ended would gain nothing.
    if (!item.value->on_host && item.idle_ns > host.time_ns(Lane::kToHost, item.value->bytes))
      dirty.push_back(item.value);
    return true;
  });
  for (Value* value : dirty) {
    if (host.used_bytes() + value->bytes <= host.budget()) host.send(value);
  }
}

}  // namespace remat::internal
