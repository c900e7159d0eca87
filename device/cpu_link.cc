#include <remat/device/links.h>

#include <remat/device/host_pages.h>

#include <array>
#include <cstring>
#include <deque>

namespace remat::internal {
namespace {

// It makes each copy at the last moment that the rules allow. So whatever touches bytes without waiting for their copy
// goes wrong on the CPU every time, where on a GPU it would only now and then.
class LateLink final : public Link {
 public:
  explicit LateLink(Backend& backend) : backend_(backend) {}

  Ticket start(Direction direction, size_t device_offset, size_t host_offset, size_t bytes) override {
    waiting(direction).push_back({++last_ticket_, device_offset, host_offset, bytes});
    return last_ticket_;
  }

  void join(Direction direction, Ticket ticket) noexcept override {
    for (std::deque<Copy>& copies = waiting(direction); !copies.empty() && copies[0].ticket <= ticket;
         copies.pop_front()) {
      backend_.perform([&] {
        std::byte* on_device = backend_.base() + copies[0].device_offset;
        std::byte* on_host = pages_.base() + copies[0].host_offset;
        const bool to_host = direction == Direction::kToHost;
        std::memcpy(to_host ? on_host : on_device, to_host ? on_device : on_host, copies[0].bytes);
      });
    }
  }

  void move_on_host(size_t to, size_t from, size_t bytes) override {
    finish_all();
    backend_.perform([&] { std::memmove(pages_.base() + to, pages_.base() + from, bytes); });
  }

  void set_capacity(size_t bytes) override {
    finish_all();
    backend_.perform([&] { pages_.resize(bytes); });
  }

  void work_on_host(Tickets /*after*/, size_t /*bytes*/, absl::FunctionRef<void(std::byte*)> work) override {
    work(pages_.base());
  }

  double copy_ns(Direction /*direction*/, size_t bytes) const override { return work_ns(bytes); }
  double work_ns(size_t bytes) const override {
    return kCpuThroughput.launch_ns + 2 * static_cast<double>(bytes) / kCpuThroughput.bytes_per_ns;
  }

 private:
  struct Copy {
    Ticket ticket;
    size_t device_offset, host_offset, bytes;
  };

  std::deque<Copy>& waiting(Direction direction) { return waiting_[static_cast<size_t>(direction)]; }
  void finish_all() {
    for (const Direction direction : {Direction::kToHost, Direction::kToDevice}) join(direction, last_ticket_);
  }

  Backend& backend_;
  HostPages pages_;
  std::array<std::deque<Copy>, 2> waiting_;
  Ticket last_ticket_ = 0;
};

}  // namespace

std::unique_ptr<Link> make_cpu_link(Backend& backend) { return std::make_unique<LateLink>(backend); }

}  // namespace remat::internal
