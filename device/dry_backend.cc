#include <remat/device/backend.h>

#include <cstring>

namespace remat::internal {
namespace {

class DryBackend final : public Backend {
 public:
  explicit DryBackend(Device device) : is_cuda_(device.is_cuda()) {}

  std::string name() const override { return "dry run"; }
  // A GPU is taken to be an H100.
  Throughput throughput() const override { return is_cuda_ ? gpu_throughput(132) : kCpuThroughput; }

  std::byte* base() const override { return &never_read_; }
  size_t default_capacity() const override { return size_t{1} << 60U; }
  size_t capacity_for(size_t /*budget*/) const override { return default_capacity(); }
  void commit(size_t /*offset*/, size_t /*bytes*/) override {}
  void decommit(size_t /*offset*/, size_t /*bytes*/) override {}
  size_t committed_bytes() const override { return 0; }

  void move(std::byte* /*to*/, const std::byte* /*from*/, size_t /*bytes*/) override {}
  void fill(std::byte* /*to*/, uint8_t /*value*/, size_t /*bytes*/) override {}
  void check_guard(const std::byte* /*at*/, uint8_t /*value*/, size_t /*bytes*/) override {}
  void upload(std::byte* /*to*/, const std::byte* /*host*/, size_t /*bytes*/) override {}
  void download(std::byte* host, const std::byte* /*from*/, size_t bytes) override { std::memset(host, 0, bytes); }
  bool holds_values() const override { return false; }
  void perform(absl::FunctionRef<void()> /*work*/) override {}
  FaultReport* fault_report() override { return &fault_; }

  void start_timer() override {}
  void stop_timer(uint64_t /*tag*/) override {}
  std::optional<Timing> finished_timer() override { return std::nullopt; }

 private:
  bool is_cuda_;
  mutable std::byte never_read_{};
  FaultReport fault_;
};

}  // namespace

std::unique_ptr<Backend> make_dry_backend(Device device) { return std::make_unique<DryBackend>(device); }

}  // namespace remat::internal
