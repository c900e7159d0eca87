// The second place for a value's bytes: the host's memory, within a budget of its own.
//
//     resident  on_host
//        yes       no      *dirty*: to leave, it must be sent, unless it has lineage
//        yes       yes     *clean*: it leaves for free, and stays clean until it is written
//        no        yes     it comes back by a fetch, not a recomputation
//
// Both flags are set when a copy starts, not when it ends. Until settle(), the value's block must not be written, moved
// or freed, nor read if the copy is a fetch.
//
// A copy on the host is *spare* if the value is resident or has lineage. Spare ones give way when the host is full.
//
// An optimizer's step is a row of calls with short kernels and long copies. The program only queues those, so it soon
// has a *lead* on the device. It can spend that on running later calls of the row itself, on the host's bytes:
//
//     link and device    |----- part 1 -----|----- part 4 -----|
//     program            |- part 2 -|- part 3 -|- part 5 -|
//
// It never spends more than it has, so a slow host takes few parts, and delays nothing.
#pragma once

#include <remat/allocator/link.h>
#include <remat/allocator/window.h>
#include <remat/runtime/engine/call.h>
#include <remat/runtime/engine/counters.h>
#include <remat/runtime/engine/lineage.h>

#include <array>
#include <optional>

namespace remat::internal {

class HostTier final : private Tenants {
 public:
  // `work_ns` is the time of all the kernels so far.
  HostTier(Lineage& lineage, const Observers& observers, Counters& counters, const double& work_ns)
      : observers_(observers), counters_(counters), work_ns_(work_ns), stays_(lineage.values()) {}

  bool is_on() const { return capacity() > 0; }
  const Link& link() const { return *link_; }
  size_t capacity() const { return arena_.capacity(); }
  size_t used_bytes() const { return arena_.used_bytes(); }
  // Of the copies that are not spare.
  size_t sole_bytes() const { return sole_bytes_; }
  size_t room() const { return capacity() - sole_bytes_; }
  // The sole copies must fit, and nothing is under way. The link is the same each time, and outlives this.
  void resize(Link& link, size_t capacity);
  std::vector<Value*> values() const;

  bool can_take(const Value& value) const { return value.on_host || value.bytes <= room(); }
  // Starts to copy a dirty value, which it can take.
  void send(Value* value);
  // Starts to fill the block that an absent value has just been given.
  void fetch(Value* value);
  // The device's later work waits for the value's copy, if one is under way.
  void settle(const Value& value) noexcept {
    if (value.on_host) join(value);
  }
  void settle_for_reading(const Value& value) noexcept;
  // Shows `read` the host's bytes of a value that is there, once they have arrived.
  void read(const Value& value, absl::FunctionRef<void(const std::byte*)> read);
  // Call before the value is written or destroyed.
  void forget(Value* value) noexcept;
  // Call when a value has become resident or has ceased to be.
  void note_residence(const Value& value);

  // A call that must run on the device ends the row.
  void begin_call(const Call& call) {
    lead_ns_ = call.may_run_on_host ? std::optional(lead_ns_.value_or(0)) : std::nullopt;
  }
  bool has_lead() const { return lead_ns_ > 0; }
  // False unless the call's operands are on the host alone, and the lead is long enough.
  bool try_to_run(const Call& call);

  void note_move(double ns) { other_ns_ += ns; }
  // Whether the device would have to wait for its copy.
  bool is_under_way(const Value& value) const { return value.on_host && leaving_ns(value) > 0; }
  // What the device would wait if the resident value left now, and what bringing it back takes.
  double leaving_ns(const Value& value) const;
  double return_ns(size_t bytes) const { return link_->copy_ns(Direction::kToDevice, bytes); }

 private:
  struct Copy {
    Direction direction;
    Link::Ticket ticket;
    double ends_ns;
  };
  struct Stay {
    Block* block = nullptr;
    std::optional<Copy> under_way{};
    bool is_sole = false;
    Link::Tickets latest_copies{};
  };

  double now_ns() const { return work_ns_ + other_ns_; }
  double next_start_ns(Direction direction) const;
  void start(Direction direction, Value* value);
  void join(const Value& value) noexcept;
  void drop_spares(size_t wanted_bytes);

  double eviction_price(const Block& block, double ceiling) override;
  void evict(Block* block) override { forget(static_cast<Value*>(block->owner)); }
  void move(Block* block, Block* hole, size_t offset) override;

  const Observers& observers_;
  Counters& counters_;
  const double& work_ns_;
  Link* link_ = nullptr;
  Arena arena_{0};
  PerValue<Stay> stays_;
  size_t sole_bytes_ = 0;
  double other_ns_ = 0;                    // in stalls and moves
  std::array<double, 2> busy_until_ns_{};  // by direction
  std::optional<double> lead_ns_;          // within a row
};

}  // namespace remat::internal
