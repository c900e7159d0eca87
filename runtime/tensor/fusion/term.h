#pragma once

#include <remat/runtime/tensor/op.h>
#include <remat/runtime/tensor/tensor_impl.h>

#include <list>

namespace remat::internal {

// One version of a storage, while it is deferred or something deferred reads it. It is one of three things:
//
// - *Written*: it has a value, which it keeps alive for its readers.
// - A *step*: an elementwise op on its operands.
// - A *patchwork*: each operand fills the part that its spec names. A first one as large as the whole is the ground,
//   which shows where the others leave gaps.
struct Term final : Shaped, std::enable_shared_from_this<Term> {
  struct Operand {
    std::shared_ptr<Term> term;  // null if it was left out
    Spec spec;
  };
  using Operands = absl::InlinedVector<Operand, 2>;

  std::string shape() const override { return shape_text(spec); }
  bool is_patchwork() const { return is_deferred && op == nullptr; }
  bool has_ground() const { return is_patchwork() && operands[0].spec.numel() == spec.numel(); }
  // Every element is the same number.
  bool is_constant() const { return is_deferred && operands.empty(); }
  // Its readers alone keep it, and they are smaller than it is, or there may soon be no room to write them beside it.
  bool is_a_burden(bool is_tight) const { return holder == nullptr && (is_tight || bytes_read < spec.bytes()); }

  Spec spec;                  // dense, and the whole storage
  Storage* holder = nullptr;  // null once the program has let go of this version
  Value* value = nullptr;
  absl::InlinedVector<Term*, 2> readers;
  size_t bytes_read = 0;  // by all of them together

  bool is_deferred = false;
  OpPtr op;
  Operands operands;
  const char* name = "";
  Origin origin;
  uint64_t serial = 0;
  std::list<Term*>::iterator entry;
  int depth = 0;         // of the deferred terms behind it, when it was made
  bool is_owed = false;  // the program holds it, and no op has read it
  uint64_t mark = 0;     // the last sweep that chose it
  uint64_t visit = 0;    // the last that passed through it
};

}  // namespace remat::internal
