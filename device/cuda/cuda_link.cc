// A stream for each lane, over host memory that is pinned a piece at a time.
#include <remat/device/cuda/cuda_link.h>

#include <remat/allocator/score.h>
#include <remat/base/bytes.h>
#include <remat/base/check.h>
#include <remat/device/cuda/owned.h>
#include <remat/device/host_pages.h>

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cfenv>
#include <cstring>
#include <deque>
#include <vector>

namespace remat::internal {
namespace {

constexpr size_t kPieceBytes = size_t{256} << 20U;
// Less work than this mostly times how soon the host's threads wake. A host that was so found slow would get no more
// work, and never be timed again.
constexpr size_t kLeastTimedWorkBytes = size_t{16} << 20U;

// Under PyTorch the thread's card may be another.
class OnCard {
 public:
  explicit OnCard(int index) {
    cudaGetDevice(&before_);
    if (before_ != index) is_changed_ = cudaSetDevice(index) == cudaSuccess;
  }
  OnCard(const OnCard&) = delete;
  OnCard& operator=(const OnCard&) = delete;
  ~OnCard() {
    if (is_changed_) cudaSetDevice(before_);
  }

 private:
  int before_ = 0;
  bool is_changed_ = false;
};

// The speed over about a step's worth of bytes. It is lower while the other lanes are busy, and that must count too.
class Speedometer {
 public:
  double bytes_per_ns() const { return bytes_ / ns_; }
  void add(size_t bytes, double ns) {
    constexpr double kRememberedBytes = 32e9;
    const double kept = std::min(kRememberedBytes / bytes_, 1.0);
    bytes_ = bytes_ * kept + static_cast<double>(bytes);
    ns_ = ns_ * kept + ns;
  }

 private:
  // A first guess of 25 GB/s, which one large timing outweighs.
  double bytes_ = 25e5;
  double ns_ = 1e5;
};

// Stretches of a stream's time, each between two events, in the order in which they were recorded.
class Spans {
 public:
  struct Span {
    Event started = make_event(cudaEventDefault);
    Event ended = make_event(cudaEventDefault);
    size_t bytes = 0;
    std::unique_ptr<std::function<void()>> callback{};  // lives until the span has ended
  };

  // `enqueue` takes the span. Returns its number, from 1.
  template <class Enqueue>
  uint64_t add(cudaStream_t stream, Enqueue enqueue) {
    if (idle_.empty()) idle_.emplace_back();
    check(cudaEventRecord(idle_.back().started.get(), stream), "cudaEventRecord");
    enqueue(idle_.back());
    check(cudaEventRecord(idle_.back().ended.get(), stream), "cudaEventRecord");
    running_.push_back(std::move(idle_.back()));
    idle_.pop_back();
    return retired_ + running_.size();
  }
  // Null if it is known to have ended.
  cudaEvent_t end_of(uint64_t number) const {
    return number > retired_ ? running_[number - retired_ - 1].ended.get() : nullptr;
  }
  // Tells `count` the bytes and the time of each one that has ended since. It never waits.
  template <class Count>
  void retire(Count count) {
    for (; !running_.empty() && cudaEventQuery(running_[0].ended.get()) == cudaSuccess; ++retired_) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, running_[0].started.get(), running_[0].ended.get()), "timing a copy");
      count(running_[0].bytes, std::max(milliseconds * 1e6 - kLinkLatencyNs, 0.0));
      running_[0].callback = nullptr;
      idle_.push_back(std::move(running_[0]));
      running_.pop_front();
    }
  }

 private:
  std::deque<Span> running_;
  std::vector<Span> idle_;
  uint64_t retired_ = 0;
};

// One lane. Each job is timed, which is how the link knows its speed.
struct LaneStream {
  using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
  Stream stream = create_owned<Stream>("cudaStreamCreate", cudaStreamCreateWithFlags, unsigned{cudaStreamNonBlocking});
  Spans jobs;
  Speedometer speed;
};

class CudaLink final : public Link {
 public:
  CudaLink(Backend& backend, int index, AddNote add_note)
      : backend_(backend),
        index_(index),
        device_stream_(static_cast<cudaStream_t>(backend.native_stream())),
        add_note_(std::move(add_note)) {}
  CudaLink(const CudaLink&) = delete;
  CudaLink& operator=(const CudaLink&) = delete;
  ~CudaLink() override {
    for (const LaneStream& lane : lanes_) cudaStreamSynchronize(lane.stream.get());
    unpin_all();
  }

  Ticket start_copy(Lane lane, size_t device_offset, size_t host_offset, size_t bytes, Tickets after) override {
    const OnCard on_card(index_);
    backend_.flush();
    pin_up_to(host_offset + bytes);
    cudaStream_t stream = lanes_[lane].stream.get();
    check(cudaEventRecord(work_so_far_.get(), device_stream_), "cudaEventRecord");
    check(cudaStreamWaitEvent(stream, work_so_far_.get()), "cudaStreamWaitEvent");
    const bool to_host = lane == Lane::kToHost;
    return add_job(lane, bytes, after, [&](Spans::Span& /*job*/) {
      // CUDA takes no copy across two pinned pieces.
      for (size_t done = 0, part = 0; done < bytes; done += part) {
        part = std::min(bytes - done, kPieceBytes - (host_offset + done) % kPieceBytes);
        std::byte* on_device = backend_.base() + device_offset + done;
        std::byte* on_host = pages_.base() + host_offset + done;
        check(cudaMemcpyAsync(to_host ? on_host : on_device, to_host ? on_device : on_host, part,
                              to_host ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice, stream),
              "copying between the GPU and the host");
      }
    });
  }

  // It runs on a thread of CUDA's, which may have inherited any rounding mode.
  Ticket start_work(Work work, size_t bytes, Tickets after) override {
    const OnCard on_card(index_);
    return add_job(Lane::kOnHost, bytes, after, [&](Spans::Span& job) {
      job.callback = std::make_unique<std::function<void()>>([work = std::move(work), host = pages_.base()] {
        std::fesetenv(FE_DFL_ENV);
        work(host);
      });
      const auto call = [](void* callback) { (*static_cast<std::function<void()>*>(callback))(); };
      check(cudaLaunchHostFunc(lanes_[Lane::kOnHost].stream.get(), call, job.callback.get()), "cudaLaunchHostFunc");
    });
  }

  // Launches that are held back then wait too, which is harmless: sending them here could throw.
  void join(Lane lane, Ticket ticket) noexcept override {
    cudaEvent_t ended = lanes_[lane].jobs.end_of(ticket);
    if (ended == nullptr) return;
    const OnCard on_card(index_);
    const auto wait = [&](Spans::Span& /*stall*/) { cudaStreamWaitEvent(device_stream_, ended); };
    try {
      stalled_ns();
      stalls_.add(device_stream_, wait);
    } catch (const std::exception&) {
      cudaStreamWaitEvent(device_stream_, ended);  // untimed
    }
  }

  const std::byte* wait(Tickets tickets) override {
    for (const Lane lane : kLanes) {
      if (cudaEvent_t ended = lanes_[lane].jobs.end_of(tickets[lane]))
        check(cudaEventSynchronize(ended), "waiting for a copy");
    }
    return pages_.base();
  }

  void move_on_host(size_t to, size_t from, size_t bytes) override {
    finish_all();
    std::memmove(pages_.base() + to, pages_.base() + from, bytes);
  }

  void set_capacity(size_t bytes) override {
    if (bytes == pages_.size()) return;
    finish_all();
    unpin_all();
    pages_.resize(bytes);
    // Or else fork() would copy all that is pinned, for each of a DataLoader's workers.
    madvise(pages_.base(), bytes, MADV_DONTFORK);
  }

  double time_ns(Lane lane, size_t bytes) const override {
    return link_cost_ns(bytes, lanes_[lane].speed.bytes_per_ns());
  }
  std::optional<double> stalled_ns() override {
    stalls_.retire([&](size_t /*bytes*/, double ns) { stalled_ns_ += ns; });
    return stalled_ns_;
  }

 private:
  template <class Enqueue>
  Ticket add_job(Lane lane, size_t bytes, Tickets after, Enqueue enqueue) {
    cudaStream_t stream = lanes_[lane].stream.get();
    for (const Lane each : kLanes) {
      LaneStream& other = lanes_[each];
      other.jobs.retire([&](size_t done, double ns) {
        if (each != Lane::kOnHost || done >= kLeastTimedWorkBytes) other.speed.add(done, ns);
      });
      cudaEvent_t ended = each == lane ? nullptr : other.jobs.end_of(after[each]);
      if (ended != nullptr) check(cudaStreamWaitEvent(stream, ended), "cudaStreamWaitEvent");
    }
    try {
      return lanes_[lane].jobs.add(stream, [&](Spans::Span& job) {
        job.bytes = bytes;
        enqueue(job);
      });
    } catch (...) {
      cudaStreamSynchronize(stream);  // some of its pieces may have begun
      throw;
    }
  }

  void finish_all() {
    for (const LaneStream& lane : lanes_) check(cudaStreamSynchronize(lane.stream.get()), "waiting for copies");
  }

  void pin_up_to(size_t end) {
    for (; pinned_pieces_ * kPieceBytes < end && !pinning_failed_; ++pinned_pieces_) {
      const size_t offset = pinned_pieces_ * kPieceBytes;
      const cudaError_t status = cudaHostRegister(pages_.base() + offset, std::min(kPieceBytes, pages_.size() - offset),
                                                  cudaHostRegisterDefault);
      if (status == cudaSuccess) continue;
      cudaGetLastError();
      pinning_failed_ = true;
      return add_note_(concat("host memory beyond ", format_bytes(offset), " could not be pinned (",
                              cudaGetErrorName(status),
                              "), so copies to and from it are slower, and hold up the program"));
    }
  }

  void unpin_all() {
    while (pinned_pieces_ > 0) cudaHostUnregister(pages_.base() + --pinned_pieces_ * kPieceBytes);
    pinning_failed_ = false;
  }

  Backend& backend_;
  int index_;
  cudaStream_t device_stream_;
  AddNote add_note_;
  HostPages pages_;
  size_t pinned_pieces_ = 0;
  bool pinning_failed_ = false;
  PerLane<LaneStream> lanes_{};
  Event work_so_far_ = make_event(cudaEventDisableTiming);
  Spans stalls_;  // of the device's stream
  double stalled_ns_ = 0;
};

}  // namespace

std::unique_ptr<Link> make_cuda_link(Backend& backend, int index, AddNote add_note) {
  const OnCard on_card(index);
  return std::make_unique<CudaLink>(backend, index, std::move(add_note));
}

}  // namespace remat::internal
