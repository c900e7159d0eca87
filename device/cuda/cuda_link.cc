// A stream for each direction, over host memory that is pinned a piece at a time.
#include <remat/allocator/score.h>
#include <remat/base/bytes.h>
#include <remat/base/check.h>
#include <remat/device/cuda/owned.h>
#include <remat/device/host_pages.h>
#include <remat/device/links.h>

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <deque>
#include <vector>

namespace remat::internal {
namespace {

constexpr size_t kPieceBytes = size_t{256} << 20U;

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

// The speed of about the last gibibyte.
class Speedometer {
 public:
  double bytes_per_ns() const { return bytes_ / ns_; }
  void add(size_t bytes, double ns) {
    constexpr double kRememberedBytes = 1 << 30;
    const double kept = std::min(kRememberedBytes / bytes_, 1.0);
    bytes_ = bytes_ * kept + static_cast<double>(bytes);
    ns_ = ns_ * kept + ns;
  }

 private:
  // A first guess of 25 GB/s, which one large timing outweighs.
  double bytes_ = 25e5;
  double ns_ = 1e5;
};

// One direction's copies. Each is timed, which is how the link knows its speed.
class Lane {
 public:
  cudaStream_t stream() const { return stream_.get(); }
  double bytes_per_ns() const { return speed_.bytes_per_ns(); }

  template <class Enqueue>
  Link::Ticket add(cudaStream_t after, size_t bytes, Enqueue enqueue) {
    retire_finished();
    if (idle_.empty()) idle_.emplace_back();
    Copy& copy = idle_.back();
    check(cudaEventRecord(copy.may_start.get(), after), "cudaEventRecord");
    check(cudaStreamWaitEvent(stream(), copy.may_start.get()), "cudaStreamWaitEvent");
    check(cudaEventRecord(copy.started.get(), stream()), "cudaEventRecord");
    try {
      enqueue();
      check(cudaEventRecord(copy.ended.get(), stream()), "cudaEventRecord");
    } catch (...) {
      cudaStreamSynchronize(stream());  // some of its pieces may have begun
      throw;
    }
    copy.bytes = bytes;
    running_.push_back(std::move(copy));
    idle_.pop_back();
    return retired_ + running_.size();
  }

  void hold_back(cudaStream_t waiter, Link::Ticket ticket) const {
    if (ticket > retired_) cudaStreamWaitEvent(waiter, running_[ticket - retired_ - 1].ended.get());
  }
  void wait_for(Link::Ticket ticket) const {
    if (ticket > retired_)
      check(cudaEventSynchronize(running_[ticket - retired_ - 1].ended.get()), "waiting for a copy");
  }

 private:
  struct Copy {
    Event may_start = make_event(cudaEventDisableTiming);
    Event started = make_event(cudaEventDefault);
    Event ended = make_event(cudaEventDefault);
    size_t bytes = 0;
  };

  void retire_finished() {
    for (; !running_.empty() && cudaEventQuery(running_[0].ended.get()) == cudaSuccess; ++retired_) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, running_[0].started.get(), running_[0].ended.get()), "timing a copy");
      speed_.add(running_[0].bytes, std::max(milliseconds * 1e6 - kLinkLatencyNs, 0.0));
      idle_.push_back(std::move(running_[0]));
      running_.pop_front();
    }
  }

  using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
  Stream stream_ = create_owned<Stream>("cudaStreamCreate", cudaStreamCreateWithFlags, unsigned{cudaStreamNonBlocking});
  std::deque<Copy> running_;
  std::vector<Copy> idle_;
  Link::Ticket retired_ = 0;
  Speedometer speed_;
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
    for (const Lane& lane : lanes_) cudaStreamSynchronize(lane.stream());
    unpin_all();
  }

  Ticket start(Direction direction, size_t device_offset, size_t host_offset, size_t bytes) override {
    const OnCard on_card(index_);
    backend_.flush();
    pin_up_to(host_offset + bytes);
    Lane& lane = lanes_[static_cast<size_t>(direction)];
    const bool to_host = direction == Direction::kToHost;
    return lane.add(device_stream_, bytes, [&] {
      // CUDA takes no copy across two pinned pieces.
      for (size_t done = 0, part = 0; done < bytes; done += part) {
        part = std::min(bytes - done, kPieceBytes - (host_offset + done) % kPieceBytes);
        std::byte* on_device = backend_.base() + device_offset + done;
        std::byte* on_host = pages_.base() + host_offset + done;
        check(cudaMemcpyAsync(to_host ? on_host : on_device, to_host ? on_device : on_host, part,
                              to_host ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice, lane.stream()),
              "copying between the GPU and the host");
      }
    });
  }

  // Launches that are held back then wait too, which is harmless: sending them here could throw.
  void join(Direction direction, Ticket ticket) noexcept override {
    const OnCard on_card(index_);
    lanes_[static_cast<size_t>(direction)].hold_back(device_stream_, ticket);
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

  void work_on_host(Tickets after, size_t bytes, absl::FunctionRef<void(std::byte*)> work) override {
    for (size_t direction = 0; direction < lanes_.size(); ++direction) lanes_[direction].wait_for(after[direction]);
    const auto began = std::chrono::steady_clock::now();
    work(pages_.base());
    host_speed_.add(bytes, std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - began).count());
  }

  double work_ns(size_t bytes) const override { return static_cast<double>(bytes) / host_speed_.bytes_per_ns(); }
  double copy_ns(Direction direction, size_t bytes) const override {
    return link_cost_ns(bytes, lanes_[static_cast<size_t>(direction)].bytes_per_ns());
  }

 private:
  void finish_all() {
    for (const Lane& lane : lanes_) check(cudaStreamSynchronize(lane.stream()), "waiting for copies");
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
  std::array<Lane, 2> lanes_;
  Speedometer host_speed_;
};

}  // namespace

std::unique_ptr<Link> make_cuda_link(Backend& backend, int index, AddNote add_note) {
  const OnCard on_card(index);
  return std::make_unique<CudaLink>(backend, index, std::move(add_note));
}

}  // namespace remat::internal
