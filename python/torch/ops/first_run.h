// Turns a kernel into a call of the engine's, and its results into managed storages.
//
// If the kernel can be run again, each storage that it writes gets a new version, as an output of the call:
//
//     outputs      [ the update in place ][ other storages that it writes ][ its results ]
//
// If it cannot, those storages lose their lineage and are written as state.
#pragma once

#include <remat/python/torch/replay/rerun.h>
#include <remat/python/torch/storage/managed_storage.h>

namespace remat::internal {

// It lives within one Turn.
class FirstRun {
 public:
  // `storages` are the operands', null where one holds no bytes. They are kept alive beyond the turn.
  FirstRun(DeviceArena& arena, Kernel& kernel, std::span<const c10::Storage> storages);
  FirstRun(const FirstRun&) = delete;
  FirstRun& operator=(const FirstRun&) = delete;
  ~FirstRun() { close_buffers(); }

  Tensors execute();

 private:
  class KernelTask;

  // A storage, with all that the operands on it do.
  struct Buffer {
    const c10::Storage* storage;
    c10::TensorImpl* tensor;  // one of them
    Access access;
    ManagedStorage* managed = nullptr;  // in this arena
    Binding::Source source = Binding::Source::kNothing;
    size_t index = 0;
  };
  struct Adoption {
    Value* value;
    uint32_t position;  // among the results
  };

  void gather_buffers();
  const char* find_why_no_lineage();
  const char* why_untrusted(const Buffer& buffer);
  Habit& find_habit();
  void arrange_without_lineage();
  void arrange_with_lineage(Rerun& rerun);
  void arrange_read(Buffer& buffer, Rerun& rerun);
  Values try_execute();
  Values execute_with_retries();
  void run(const Placement& placement);
  void take_results(Allocations& allocations);
  void conclude(Call& call, Values& outputs);
  void adopt(const Adoption& adoption);
  // Returns whether any has ceased to be managed.
  bool close_buffers();

  DeviceArena& arena_;
  Kernel& kernel_;
  std::span<const c10::Storage> storages_;
  absl::InlinedVector<Buffer, 6> buffers_;
  absl::InlinedVector<uint32_t, 6> buffer_of_operand_;
  const char* why_no_lineage_ = nullptr;
  Habit* habit_ = nullptr;

  absl::InlinedVector<Value*, 6> inputs_;
  absl::InlinedVector<Value*, 2> state_;
  absl::InlinedVector<ManagedStorage*, 2> written_;  // by output
  int overwritten_input_ = -1;
  bool writes_for_good_ = false;  // so it cannot start again once it has begun
  Rerun* rerun_ = nullptr;

  Pattern forecast_;
  bool is_forecast_ = false;  // and not just a relative's pattern
  bool has_begun_ = false;
  std::exception_ptr failure_;
  size_t bytes_until_failure_ = 0;

  Tensors results_;
  absl::InlinedVector<Adoption, 2> adoptions_;
  Pattern pattern_;
};

}  // namespace remat::internal
