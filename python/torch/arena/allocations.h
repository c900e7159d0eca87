// What one run of a kernel allocates.
//
// PyTorch's kernels allocate their own results and temporaries as they go, while the engine wants to place an op's
// outputs before it runs. So each run leaves a *pattern* for the next one on the same shapes:
//
//     the kernel asks for     4 MiB     1 MiB     4 MiB     1 MiB
//     the pattern says        -         -         result    -           "the second request of 4 MiB"
//     and so it gets          [ the workspace ]   output 0  [ the workspace ]
//
// A pattern is only a forecast. What it did not foresee is placed as it comes, and the caller sorts that out
// afterwards.
#pragma once

#include <remat/runtime/engine/engine.h>

#include <absl/container/inlined_vector.h>

#include <exception>
#include <vector>

namespace remat::internal {

class DeviceArena;

// By moves alone.
bool can_open_hole(const Arena& arena, size_t bytes);

struct Pattern {
  struct Result {
    size_t bytes;
    uint32_t same_size_before;  // the earlier requests of that size
    uint32_t ordinal;           // all the earlier requests
    uint32_t position;          // among the tensors that the kernel returns
  };

  struct Temporary {
    uint32_t ordinal;
    size_t bytes;
    size_t offset;  // in the workspace
  };

  // Of the blocks for its results and its workspace.
  size_t total_bytes() const;

  absl::InlinedVector<Result, 2> results;
  size_t workspace_bytes = 0;
  // In order. If there are none, each lies on top of those that are still held, as on a stack.
  std::vector<Temporary> temporaries;
};

// What a request does if it finds no free room.
enum class WhenFull : uint8_t {
  kFail,   // while the program fits. The kernel starts again, in a hole that the engine opens without evicting
  kEvict,  // and if that is not enough, it throws what no library catches, so none changes its algorithm
  kLetLibraryChoose,
};

// Each call needs the state lock. There is at most one at a time, in the thread that has the op lock.
class Allocations {
 public:
  static constexpr uint32_t kStillHeld = UINT32_MAX;

  struct Request {
    Value* value;  // anchored; null once it is freed or taken
    std::byte* address;
    size_t bytes;
    uint32_t same_size_before;
    uint32_t freed_before = kStillHeld;  // this many requests had come by then
    bool is_output = false;              // the value is one that the engine placed
    bool is_result = false;
  };

  // The pattern's results are the placement's last outputs. If it has fewer, the pattern is the family's, and tells
  // only which hint each request should take.
  Allocations(DeviceArena& arena, const char* name, const Pattern& pattern, const Placement& placement,
              size_t written_count);
  Allocations(const Allocations&) = delete;
  Allocations& operator=(const Allocations&) = delete;
  // Whatever PyTorch still holds becomes escaped.
  ~Allocations();

  // Null unless a kernel is running in this arena.
  static Allocations* of_this_thread(const DeviceArena& arena);
  static Allocations* of_any_thread(const DeviceArena& arena);

  void* allocate(size_t bytes);
  // False if the address is not from this run.
  bool free(const void* address);
  // Null unless PyTorch still holds it.
  Request* find(const void* address);
  // The caller owns the value from now on. Returns its entry for the next pattern.
  Pattern::Result take_result(Request& request, uint32_t position);
  // A library may keep a block that the pattern took for a result. It becomes escaped, and leaves that output unplaced.
  void give_up_kept_outputs();

  // Fits all requests but the results into one hole, and sets the pattern's workspace and temporaries.
  void lay_out_workspace(Pattern& pattern) const;
  // One that failed included.
  size_t request_count() const { return requests_.size(); }
  // The request that failed last, if any did.
  const std::exception_ptr& failure() const { return failure_; }
  // It failed only because of WhenFull::kFail.
  bool found_no_hole() const { return found_no_hole_; }
  // A library has tried out kernels, so this run says little of the next.
  bool is_unusual = false;
  WhenFull when_full = WhenFull::kEvict;

 private:
  Value* foreseen_output(size_t bytes, uint32_t same_size_before) const;
  size_t hint_for(size_t bytes);
  bool fits_without_evicting(size_t bytes) const;

  DeviceArena& arena_;
  const char* name_;
  const Pattern& pattern_;
  const Placement& placement_;
  size_t written_count_;
  absl::InlinedVector<Request, 6> requests_;
  absl::InlinedVector<std::pair<size_t, uint32_t>, 6> counts_by_size_;
  absl::InlinedVector<uint32_t, 6> in_workspace_;  // a stack of requests
  std::exception_ptr failure_;
  bool found_no_hole_ = false;
};

}  // namespace remat::internal
