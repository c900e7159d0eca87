// The file that keeps convolutions' searches from run to run, which users know as the plan cache: a header, then one
// JSON object a line. Lines are only appended, under a lock, and a later one for a problem replaces an earlier one. No
// fault of the file is an error.
#pragma once

#include <remat/ops/convolution/algorithm_choice.h>

#include <filesystem>
#include <functional>
#include <map>
#include <set>

namespace remat::internal {

struct TuningKey {
  std::string card;
  std::string libraries;
  std::string problem;

  friend auto operator<=>(const TuningKey&, const TuningKey&) = default;  // NOLINT(modernize-use-nullptr)
};

// Not thread-safe.
class TuningFile {
 public:
  static constexpr size_t kLargestBytes = size_t{16} << 20U;
  using Warn = std::function<void(const std::string&)>;

  TuningFile(std::filesystem::path path, Warn warn) : path_(std::move(path)), warn_(std::move(warn)) {}

  // $REMAT_PLAN_CACHE, or a file in the user's cache folder; empty for none.
  static std::filesystem::path default_path();
  const std::filesystem::path& path() const { return path_; }

  std::optional<AlgorithmSearch> find(const TuningKey& key);
  // Returns the search that stands: another process may have stored one first. That one is replaced only if rejected.
  AlgorithmSearch store(const TuningKey& key, const AlgorithmSearch& search);
  // The libraries no longer offer the stored algorithm.
  void reject(const TuningKey& key);

 private:
  class Locked;

  void read_new_lines(const Locked& file);
  void repair(const Locked& file, const std::string& damaged, const std::string& sound);
  void warn_once(const std::string& message);
  void give_up(const std::string& reason);

  std::filesystem::path path_;
  Warn warn_;
  bool usable_ = true;
  std::string text_;  // as far as it has been read
  std::map<TuningKey, AlgorithmSearch> searches_;
  std::set<std::string> warnings_;
};

}  // namespace remat::internal
