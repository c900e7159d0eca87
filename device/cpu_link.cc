#include <remat/device/backend.h>

#include <remat/device/host_pages.h>

#include <cstring>
#include <deque>

namespace remat::internal {
namespace {

// It does each job at the last moment that the rules allow. So whatever touches bytes without waiting for their copy
// goes wrong on the CPU every time, where on a GPU it would only now and then.
class LateLink final : public Link {
 public:
  explicit LateLink(Backend& backend) : backend_(backend) {}

  Ticket start_copy(Lane lane, size_t device_offset, size_t host_offset, size_t bytes, Tickets after) override {
    return add(lane, after, [=, this](std::byte* host) {
      std::byte* on_device = backend_.base() + device_offset;
      const bool to_host = lane == Lane::kToHost;
      std::memcpy(to_host ? host + host_offset : on_device, to_host ? on_device : host + host_offset, bytes);
    });
  }
  Ticket start_work(Work work, size_t /*bytes*/, Tickets after) override {
    return add(Lane::kOnHost, after, std::move(work));
  }

  // A job waits only for earlier ones, so this goes no deeper than there are lanes.
  void join(Lane lane, Ticket ticket) noexcept override {  // NOLINT(misc-no-recursion)
    for (std::deque<Job>& jobs = waiting_[lane]; !jobs.empty() && jobs[0].ticket <= ticket; jobs.pop_front()) {
      for (const Lane other : kLanes) join(other, jobs[0].after[other]);
      backend_.perform([&] { jobs[0].work(pages_.base()); });
    }
  }

  const std::byte* wait(Tickets tickets) override {
    for (const Lane lane : kLanes) join(lane, tickets[lane]);
    return pages_.base();
  }

  void move_on_host(size_t to, size_t from, size_t bytes) override {
    finish_all();
    backend_.perform([&] { std::memmove(pages_.base() + to, pages_.base() + from, bytes); });
  }

  void set_capacity(size_t bytes) override {
    finish_all();
    backend_.perform([&] { pages_.resize(bytes); });
  }

  double time_ns(Lane /*lane*/, size_t bytes) const override {
    return kCpuThroughput.launch_ns + 2 * static_cast<double>(bytes) / kCpuThroughput.bytes_per_ns;
  }

 private:
  struct Job {
    Ticket ticket;
    Tickets after;
    Work work;
  };

  Ticket add(Lane lane, Tickets after, Work work) {
    waiting_[lane].push_back({++last_ticket_, after, std::move(work)});
    return last_ticket_;
  }
  void finish_all() {
    for (const Lane lane : kLanes) join(lane, last_ticket_);
  }

  Backend& backend_;
  HostPages pages_;
  PerLane<std::deque<Job>> waiting_{};
  Ticket last_ticket_ = 0;
};

}  // namespace

std::unique_ptr<Link> Backend::make_link(const AddNote& /*add_note*/) { return std::make_unique<LateLink>(*this); }

}  // namespace remat::internal
