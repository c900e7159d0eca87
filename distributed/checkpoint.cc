#include <remat/distributed/checkpoint.h>

#include <remat/base/json_text.h>
#include <remat/distributed/job.h>
#include <remat/distributed/pending.h>
#include <remat/nn/files/safetensors.h>
#include <remat/nn/optim/sharding.h>
#include <remat/ops/common.h>

#include <absl/container/flat_hash_map.h>
#include <absl/strings/str_join.h>

#include <sstream>

namespace remat::distributed {
namespace {

using namespace internal;

// A seed and a counter for each rank.
constexpr const char* kGeneratorsSetting = "generators of the ranks";

std::string gather_generators() {
  const RngState own = get_rng_state();
  const std::vector words{static_cast<int64_t>(own.seed), static_cast<int64_t>(own.counter)};
  return absl::StrJoin(all_gather(from_data(words.data(), 2, {.dtype = kInt64})).to_vector<uint64_t>(), " ");
}

std::string hand_to_first(std::string bytes, [[maybe_unused]] int from) {
  if constexpr (kWithMpi) return hand_to_first_with_mpi(std::move(bytes), from);
  return bytes;
}

// An optimizer's state as rank 0 sees it. For each tensor of another rank it has a stand-in with no bytes, and it asks
// for the bytes when the file has come to them. So it never holds more than one such tensor.
class ScatteredState {
 public:
  // All ranks make one together.
  explicit ScatteredState(const optim::Optimizer& optimizer)
      : own_(optimizer.state_dict()), items_(own_.begin(), own_.end()) {
    if (Sharding::of(optimizer) == nullptr) return;
    if (rank() != 0) {
      hand_to_first(own_listing(), rank());
      return;
    }
    for (int owner = 1; owner < world_size(); ++owner)
      add_stand_ins(nlohmann::json::parse(hand_to_first("", owner)), owner);
    std::ranges::stable_sort(items_, {}, [](const auto& item) { return parameter_of_key(item.key()); });
  }

  NamedTensors listed() const {
    NamedTensors all;
    for (const auto& [name, tensor] : items_) all.insert(name, tensor);
    return all;
  }

  // On rank 0, while the others serve.
  std::string read(const Tensor& tensor) const {
    const auto found = places_.find(&impl_of(tensor));
    if (found == places_.end()) return bytes_of(tensor);
    request(found->second);
    return hand_to_first("", found->second.owner);
  }
  static void dismiss_the_others() { request({}); }

  void serve() const {
    const Tensors tensors = own_.values();
    for (Place place = request({}); place.owner != 0; place = request({})) {
      if (place.owner == rank()) hand_to_first(bytes_of(tensors.at(place.position)), rank());
    }
  }

 private:
  struct Place {
    int owner = 0;
    size_t position = 0;
  };

  // Gives all ranks rank 0's.
  static Place request(Place place) {
    const auto sent =
        all_reduce({static_cast<double>(place.owner), static_cast<double>(place.position)}, ReduceOp::MAX);
    return {static_cast<int>(sent[0]), static_cast<size_t>(sent[1])};
  }

  std::string own_listing() const {
    nlohmann::json listing = nlohmann::json::array();
    for (const auto& [name, tensor] : own_) listing.push_back({name, tensor.dtype(), tensor.sizes().vec()});
    return json_text(listing);
  }

  void add_stand_ins(const nlohmann::json& listing, int owner) {
    for (size_t position = 0; position < listing.size(); ++position) {
      const auto [name, dtype, sizes] = listing[position].get<std::tuple<std::string, DType, std::vector<int64_t>>>();
      if (!parameter_of_key(name)) continue;  // every rank has those
      const Tensor stand_in = zeros({}, {.dtype = dtype}).expand(sizes);
      places_[&impl_of(stand_in)] = {owner, position};
      items_.push_back({{name, stand_in}});
    }
  }

  NamedTensors own_;
  std::vector<NamedTensors::Item> items_;
  absl::flat_hash_map<const TensorImpl*, Place> places_;
};

}  // namespace

void save_checkpoint(const std::string& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const Progress& progress, const CheckpointOptions& options) {
  if (world_size() == 1 || !is_communicating())
    return remat::save_checkpoint(path, model, optimizer, progress, options);
  Progress of_all = progress;
  of_all.settings[kGeneratorsSetting] = gather_generators();
  const ScatteredState state(optimizer);
  std::optional<std::string> failure;
  if (rank() == 0) {
    try {
      write_safetensors(checkpoint_of(model, optimizer, state.listed(), of_all, options), path,
                        [&](const Tensor& tensor) { return state.read(tensor); });
    } catch (const LostContact&) {
      throw;
    } catch (const Error& error) {
      failure = error.what();
    }
    ScatteredState::dismiss_the_others();
  } else {
    state.serve();
  }
  require_of_all(failure);
}

int64_t load_checkpoint(const std::string& path, nn::Module& model, optim::Optimizer& optimizer,
                        const Metadata& settings, amp::GradScaler* scaler) {
  const int64_t position = remat::load_checkpoint(path, model, optimizer, settings, scaler);
  if (rank() == 0) return position;
  std::istringstream saved(load_metadata(path)[concat("setting.", kGeneratorsSetting)]);
  RngState own;
  for (int each = 0; each <= rank(); ++each) saved >> own.seed >> own.counter;
  set_rng_state(saved ? own : RngState{seed_of_rank(get_rng_state().seed), get_rng_state().counter});
  return position;
}

uint64_t seed_of_rank(uint64_t seed) { return seed + (static_cast<uint64_t>(rank()) << 32U); }

}  // namespace remat::distributed
