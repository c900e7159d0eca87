#include <remat/python/torch/parts/rehearsal.h>

#include <remat/base/hash.h>

#include <ATen/ops/equal.h>
#include <absl/cleanup/cleanup.h>

#include <list>
#include <ranges>

namespace remat::internal {
namespace {

constexpr int64_t kEnoughResults = Rehearsal::kEnoughResults;

class MadeUpOperands {
 public:
  MadeUpOperands(DeviceArena& arena, const AtenSplitOp& op, std::vector<View> views, size_t period)
      : op_(op), views_(std::move(views)) {
    for (size_t i = 0; i < views_.size(); ++i) {
      if (!op.own_bytes[i].empty() && views_[i].sizes.empty()) {
        storages_.push_back(op.own_storage(i));
        views_[i].offset = op.bindings[i].offset;
        continue;
      }
      const size_t item_bytes = op.split.tensors[i].item_bytes;
      views_[i].offset %= static_cast<int64_t>(kAlignment / item_bytes);
      const AliasedMemory& memory =
          memory_.emplace_back(pages_of(arena), static_cast<size_t>(views_[i].span().end) * item_bytes, period);
      storages_.push_back(storage_at(memory.address(), memory.bytes(), arena.device()));
      const auto count = static_cast<int64_t>(memory.distinct_bytes() / item_bytes);
      contents_.push_back(tensor_on(storages_.back(), op.bindings[i].dtype.toScalarType(), View::of({0, count})));
    }
  }

  // Integers may be indices, so they stay zeros.
  void fill(const std::optional<at::Generator>& generator, double low = -2, double high = 2) {
    for (const at::Tensor& all : contents_) {
      generator&& all.is_floating_point() ? all.uniform_(low, high, generator) : all.zero_();
    }
  }
  void copy_from(const MadeUpOperands& other) const {
    for (size_t i = 0; i < views_.size(); ++i)
      copy_bits(other.storages_[i], other.views_[i], storages_[i], views_[i], op_.split.tensors[i].item_bytes);
  }
  const c10::Storage& storage(size_t operand) const { return storages_[operand]; }
  const View& view(size_t operand) const { return views_[operand]; }
  Tensors tensors() const {
    Tensors all;
    for (size_t i = 0; i < views_.size(); ++i) all.push_back(op_.operand_on(i, storages_[i], views_[i]));
    return all;
  }

 private:
  const AtenSplitOp& op_;
  std::vector<View> views_;
  std::list<AliasedMemory> memory_;
  std::vector<c10::Storage> storages_;
  Tensors contents_;
};

at::Generator own_generator(c10::Device device) {
  at::Generator usual = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(usual.mutex());
  at::Generator own = usual.clone();
  own.set_current_seed(0);
  return own;
}

bool are_equal(const at::Tensor& a, const View& a_view, const at::Tensor& b, const View& b_view) {
  const c10::ScalarType bits = integer_dtype(a.itemsize());
  return at::equal(tensor_on(a.storage(), bits, a_view), tensor_on(b.storage(), bits, b_view));
}

// ---- Layouts

// False if the result does not follow the labels.
bool scale_up(const at::Tensor& tiny, const Split& whole, const AxisLabels& labels, ForeseenResult& result) {
  const View view = result.view = view_of(*tiny.unsafeGetTensorImpl());
  result.options = tiny.options();
  const auto has_rank = [&](const Extents& each) { return each.size() == view.sizes.size(); };
  const auto found = std::ranges::find_if(labels.results, has_rank);
  if (found == labels.results.end() || tiny.numel() == 0) return true;
  if (!tiny.is_non_overlapping_and_dense() || tiny.storage_offset() != 0) return false;
  result.is_split = true;
  result.labels = *found;
  Extents sizes = view.sizes;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (result.labels[dim] == AxisLabels::kWhole) continue;
    const int64_t extent = whole.axes[result.labels[dim]].extent;
    if (sizes[dim] % std::min<int64_t>(extent, 2) != 0) return false;
    sizes[dim] = sizes[dim] / std::min<int64_t>(extent, 2) * extent;
  }
  result.view = view.packed_as(sizes);
  return true;
}

// ATen lays an elementwise result out by whether each operand is dense, and by how all of its strides compare, even
// along a size of 1. Packing would change both, so a view with gaps keeps gaps and the order of its strides.
View shrink_elementwise(const View& whole, const Extents& sizes) {
  if (whole.is_dense() && std::ranges::count(whole.strides, 0) == 0) return whole.packed_as(sizes);
  View tiny{sizes, whole.strides};
  for (int64_t& stride : tiny.strides) {
    const auto smaller =
        std::ranges::count_if(whole.strides, [&](int64_t other) { return 0 < other && other < stride; });
    stride = stride == 0 ? 0 : int64_t{2} << smaller;
  }
  return tiny;
}

// Packing changes the stride of a dimension of size 1, but some ops, such as clone, give a result the very strides of a
// dense operand. So if those are not the packed ones, another tiny part runs that has them.
void copy_strides_if_op_does(DeviceArena& arena, const AtenSplitOp& op, std::vector<View> views,
                             std::vector<ForeseenResult>& results) {
  const View& whole = op.split.tensors[0].view;
  if (op.split.written || !whole.is_dense() || whole.packed().strides == whole.strides) return;
  const View packed = whole.packed();
  for (size_t dim = 0; dim < whole.sizes.size(); ++dim) {
    if (whole.strides[dim] == packed.strides[dim]) continue;
    // A stride that the tiny part has anyway would not show whether the op copies it.
    int64_t& stride = views[0].strides[dim];
    stride = whole.strides[dim] + (stride == whole.strides[dim] ? 1 : 0);
  }
  MadeUpOperands operands(arena, op, views, 0);
  operands.fill(std::nullopt);
  const torch::jit::Stack returned = op.call(operands.tensors());
  for (size_t i = 0; i < results.size(); ++i) {
    const bool is_alike = results[i].is_split && results[i].view.sizes == whole.sizes;
    if (is_alike && std::ranges::equal(returned[i].toTensor().strides(), views[0].strides))
      results[i].view.strides = whole.strides;
  }
}

// Two positions on each axis are the fewest that show the order of the strides.
std::shared_ptr<const std::vector<ForeseenResult>> run_tiny_part(DeviceArena& arena, const AtenSplitOp& op,
                                                                 const PartsRule& rule, const AxisLabels& labels) {
  const bool lays_out_result = rule.kind == PartsRule::Kind::kElementwise && !op.split.written;
  std::vector<View> views;
  for (size_t i = 0; i < op.split.operand_count; ++i) {
    const View& whole = op.split.tensors[i].view;
    Extents sizes = whole.sizes;
    for (const Split::Axis& axis : op.split.axes) {
      if (axis.dims[i] != Split::kNoDim)
        sizes[axis.dims[i]] = sizes[axis.dims[i]] / axis.extent * std::min<int64_t>(axis.extent, 2);
    }
    views.push_back(lays_out_result ? shrink_elementwise(whole, sizes) : whole.packed_as(sizes));
  }
  MadeUpOperands operands(arena, op, views, 0);
  operands.fill(std::nullopt);
  auto results = std::make_shared<std::vector<ForeseenResult>>();
  for (const c10::IValue& returned : op.call(operands.tensors())) {
    ForeseenResult& result = results->emplace_back();
    if (!returned.isTensor() || !returned.toTensor().defined()) {
      result.plain = returned;
      continue;
    }
    const at::Tensor& tiny = returned.toTensor();
    if (tiny.is_complex() || !scale_up(tiny, op.split, labels, result)) return nullptr;
    const bool may_be_zeros = rule.kind == PartsRule::Kind::kLoss || rule.kind == PartsRule::Kind::kAttention;
    if (result.is_split ? tiny.device() != arena.device() : !may_be_zeros && tiny.numel() > 0) return nullptr;
  }
  if (!views.empty()) copy_strides_if_op_does(arena, op, std::move(views), *results);
  return results;
}

// ---- Elementwise ops

constexpr int64_t kLargestVectorPair = 64;  // on the CPU

// The first strides are the contiguous ones.
bool is_same_in_layouts(DeviceArena& arena, const AtenSplitOp& op, const Extents& sizes,
                        std::initializer_list<Extents> all_strides) {
  std::list<MadeUpOperands> layouts;
  for (const Extents& strides : all_strides) {
    std::vector<View> views(op.split.operand_count);
    for (size_t i = 0; i < views.size(); ++i) {
      if (!op.split.tensors[i].view.sizes.empty()) views[i] = {sizes, strides};
    }
    layouts.emplace_back(arena, op, views, SIZE_MAX / 2);
  }
  MadeUpOperands& dense = layouts.front();
  const at::Generator generator = own_generator(arena.device());
  // A formula may have branches.
  constexpr std::array<std::pair<double, double>, 4> kDomains{{{-1, 1}, {0, 8}, {-8, 8}, {-100, 100}}};
  const int64_t rounds_for_each = 1 + 3 * kEnoughResults / 4 / (sizes[0] * sizes[1]);
  for (int64_t round = 0; round < std::ssize(kDomains) * rounds_for_each; ++round) {
    const auto [low, high] = kDomains[round % kDomains.size()];
    dense.fill(generator, low, high);
    for (const MadeUpOperands& other : layouts | std::views::drop(1)) other.copy_from(dense);
    const Tensors expected = op.run(dense.tensors());
    const auto is_same = [](const at::Tensor& a, const at::Tensor& b) {
      return are_equal(a, view_of(*a.unsafeGetTensorImpl()), b, view_of(*b.unsafeGetTensorImpl()));
    };
    for (const MadeUpOperands& other : layouts | std::views::drop(1)) {
      if (!std::ranges::equal(op.run(other.tensors()), expected, is_same)) return false;
    }
  }
  return true;
}

// A kernel has a loop for vectors, one for the elements that are left over, and one for strides. Their formulas may
// differ, or be contracted otherwise. Rows of three elements, laid out in these ways, take each in turn.
bool is_same_at_each_position(DeviceArena& arena, const AtenSplitOp& op, size_t period) {
  const auto rows = static_cast<int64_t>(std::clamp<size_t>(period / 64, 64, kEnoughResults));
  return is_same_in_layouts(arena, op, {rows, 3}, {{3, 1}, {4, 1}, {6, 2}});
}

// An op may hand contiguous operands to a library, as the CPU's GELU and logit do, and a part can be contiguous where
// the whole is not. These layouts leave no elements over.
bool is_same_if_contiguous(DeviceArena& arena, const AtenSplitOp& op) {
  constexpr int64_t kRows = 4;
  const int64_t columns = kLargestVectorPair * at::get_num_threads();
  return is_same_in_layouts(arena, op, {kRows, columns}, {{columns, 1}, {1, kRows}, {2 * columns, 1}});
}

bool has_contiguous_operands(const Split& whole) {
  return std::ranges::all_of(std::span(whole.tensors).first(whole.operand_count), [&](const Split::Tensor& operand) {
    const View& view = operand.view;
    if (view.count() > 1 && view.count() < whole.tensors.back().view.count()) return false;  // It is broadcast.
    int64_t stride = 1;
    for (size_t dim = view.sizes.size(); dim-- > 0; stride *= view.sizes[dim]) {
      if (view.sizes[dim] > 1 && view.strides[dim] != stride) return false;
    }
    return true;
  });
}

// On the CPU, elements are left over at the end of each thread's share, and of each row if the rows do not join.
bool leaves_the_same_elements_over(const Split& whole, const Split& split) {
  constexpr int64_t kGrain = 32768;  // at::internal::GRAIN_SIZE, the least for a thread; a few kernels use all threads
  const int64_t threads = at::get_num_threads();
  const auto leaves_none = [&](int64_t count) {
    const int64_t busy = std::min(threads, (count + kGrain - 1) / kGrain);
    return count % (kLargestVectorPair * threads) == 0 && count % (kLargestVectorPair * busy) == 0;
  };
  const size_t result = split.operand_count;
  const View& all = whole.tensors[result].view;
  const auto is_innermost = [&](const Split::Axis& axis) { return all.strides[axis.dims[result]] == 1; };
  const auto row = std::ranges::find_if(whole.axes, is_innermost);
  if (whole.axes.size() > 1 && (row == whole.axes.end() || row->extent % kLargestVectorPair != 0)) return false;
  if (std::ranges::any_of(split.tensors, &Split::Tensor::is_packed)) return false;
  if (all.is_dense() && !split.part_of(result, 0).is_dense()) return false;
  if (!leaves_none(split.part_of(result, 0).count())) return false;
  return threads == 1 ||
         (leaves_none(all.count()) && leaves_none(split.part_of(result, split.part_count() - 1).count()));
}

// ---- Ops whose kernel depends on the shape

// Serves the whole op's requests for tensors that do not fit.
class LargeRequests final : public Substitute {
 public:
  LargeRequests(DeviceArena& arena, Windows windows, std::function<bool(size_t)> is_large)
      : arena_(arena), windows_(std::move(windows)), is_large_(std::move(is_large)) {
    this_thread().substitute = this;
  }
  LargeRequests(const LargeRequests&) = delete;
  LargeRequests& operator=(const LargeRequests&) = delete;
  ~LargeRequests() override { this_thread().substitute = nullptr; }

  void* allocate(size_t bytes) override {
    if (!std::exchange(is_serving, false)) return nullptr;
    const absl::Cleanup go_on = [&] { is_serving = true; };
    return is_large_(bytes) ? given_.emplace_back(pages_of(arena_), bytes, windows_).address() : nullptr;
  }
  DeviceArena* owner_of(const void* address) const override {
    const auto is_there = [&](const AliasedMemory& memory) { return memory.address() == address; };
    return std::ranges::any_of(given_, is_there) ? &arena_ : nullptr;
  }
  bool is_all_real() const { return given_.empty(); }

  bool is_serving = true;

 private:
  DeviceArena& arena_;
  Windows windows_;
  std::function<bool(size_t)> is_large_;
  std::list<AliasedMemory> given_;
};

// Any other request may be a library's workspace, which must be real.
bool is_size_of_a_tensor(const Split& split, size_t bytes) {
  return std::ranges::any_of(std::views::iota(size_t{0}, split.tensors.size()), [&](size_t i) {
    const auto count = static_cast<size_t>(split.tensors[i].view.count());
    return split.splits(i) && bytes % count == 0 && bytes / count <= sizeof(double);
  });
}

std::vector<View> operand_views(const Split& split) {
  std::vector<View> views;
  for (size_t i = 0; i < split.operand_count; ++i) views.push_back(split.tensors[i].view);
  return views;
}

class AtenRehearsal final : public Rehearsal {
 public:
  AtenRehearsal(DeviceArena& arena, const AtenSplitOp& op, const Split& split, size_t room)
      : Rehearsal(split, room),
        arena_(arena),
        op_(op),
        room_(room),
        operands_(arena, op, operand_views(op.unsplit), window_bytes_),
        generator_(own_generator(arena.device())) {}

 private:
  bool run_whole() override {
    parts_.clear();
    whole_.clear();
    requests_.reset();
    operands_.fill(generator_);
    LargeRequests& requests = requests_.emplace(
        arena_, windows_, [&](size_t bytes) { return bytes > room_ / 4 && is_size_of_a_tensor(split_, bytes); });
    whole_ = op_.run(operands_.tensors());
    requests.is_serving = false;
    return requests.is_all_real();
  }

  void run_part(size_t part) override {
    parts_.clear();
    Tensors operands;
    for (size_t i = 0; i < split_.operand_count; ++i) {
      const Split::Tensor& tensor = split_.tensors[i];
      const View view = split_.part_of(i, part).shifted(operands_.view(i).offset - tensor.view.offset);
      if (!tensor.is_packed) {
        operands.push_back(op_.operand_on(i, operands_.storage(i), view));
        continue;
      }
      const c10::Storage packed = new_storage(static_cast<size_t>(view.count()) * tensor.item_bytes, op_.device);
      copy_bits(operands_.storage(i), view, packed, view.packed(), tensor.item_bytes);
      operands.push_back(op_.operand_on(i, packed, view.packed()));
    }
    parts_ = op_.run(operands);
  }

  bool have_same_bits(size_t result, const View& in_whole, absl::FunctionRef<View(const View&)> narrow) override {
    const at::Tensor& part = parts_[result];
    return are_equal(whole_[result], in_whole, part, narrow(view_of(*part.unsafeGetTensorImpl())));
  }

  DeviceArena& arena_;
  const AtenSplitOp& op_;
  size_t room_;
  MadeUpOperands operands_;
  at::Generator generator_;
  std::optional<LargeRequests> requests_;
  Tensors whole_;
  Tensors parts_;
};

}  // namespace

std::shared_ptr<const std::vector<ForeseenResult>> foresee_results(DeviceArena& arena, const AtenSplitOp& op,
                                                                   const PartsRule& rule, const AxisLabels& labels) {
  using Answer = std::shared_ptr<const std::vector<ForeseenResult>>;
  static auto* const answers = new Answers<Answer>;
  return answers->get(op.signature, [&] {
    return rehearse<Answer>(arena, op.name, [&] { return run_tiny_part(arena, op, rule, labels); });
  });
}

void raise_own_error(DeviceArena& arena, const AtenSplitOp& op) {
  std::exception_ptr error;
  const size_t room = arena.engine().room();
  const std::optional<bool> had_room = rehearse<bool>(arena, op.name, [&] {
    MadeUpOperands operands(arena, op, operand_views(op.split), 0);
    operands.fill(std::nullopt);
    LargeRequests requests(arena, {1, {}}, [&](size_t bytes) { return bytes > room / 4; });
    try {
      op.call(operands.tensors());
    } catch (const c10::Error&) {
      error = std::current_exception();
    }
    return true;
  });
  if (had_room && error) std::rethrow_exception(error);
}

bool parts_give_the_same_bits(DeviceArena& arena, const AtenSplitOp& op, const Split& split) {
  static auto* const answers = new Answers<bool>;
  const bool is_packed = std::ranges::any_of(split.tensors, &Split::Tensor::is_packed);
  if (op.check == PartsRule::Check::kNothing || (split.axes.empty() && !is_packed)) return true;
  const size_t room = arena.engine().room();
  const auto ask = [&](uint64_t key, absl::FunctionRef<bool()> question) {
    return answers->get(key, [&] { return rehearse<bool>(arena, op.name, question); });
  };
  if (op.check == PartsRule::Check::kPosition) {
    if (op.device.is_cpu() && leaves_the_same_elements_over(op.split, split)) {
      return has_contiguous_operands(op.unsplit) ||
             ask(mix(op.signature, 1), [&] { return is_same_if_contiguous(arena, op); });
    }
    return ask(op.signature, [&] { return is_same_at_each_position(arena, op, room / 32); });
  }
  return ask(key_of(split, op.signature),
             [&] { return AtenRehearsal(arena, op, split, room).agrees_with_the_whole(); });
}

}  // namespace remat::internal
