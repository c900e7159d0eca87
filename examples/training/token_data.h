// What the programs that train on tokens share.
#pragma once

#include <algorithm>
#include <memory>

#include "common.h"

namespace examples {

// That of --data and --format, or null for synthetic data. It is opened once, though each dry run makes a task of its
// own.
inline std::shared_ptr<TokenFile> token_file_of_flags() {
  if (flag_if_any("data") == "synthetic") return nullptr;
  static const auto file = std::make_shared<TokenFile>(flag_if_any("data"), flag_if_any("format"), kFlagNames);
  return file;
}

// The last twentieth is held out, up to a few hundred samples.
inline int64_t samples_to_train_on(int64_t all) { return all - std::min<int64_t>(all / 20, 256); }

}  // namespace examples
