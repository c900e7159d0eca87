// Lists folders as people keep them: with links, and with hidden files and folders, which are passed over.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace remat::data {

// All are sorted, since the order in a folder differs from disk to disk.
struct Listing {
  std::vector<std::string> files;    // with the wanted names; a broken link among them is left for its reader to name
  std::vector<std::string> folders;  // without the links that lead back up
  std::vector<std::string> faults;   // "PATH: reason" for each folder or link that is not entered

  void warn_of_faults() const;
};

using WantedName = std::function<bool(const std::filesystem::path&)>;

// The files and faults at any depth. A folder that several links lead to counts once, so every walk ends.
Listing walk_folder(const std::filesystem::path& folder, const WantedName& is_wanted);

}  // namespace remat::data

namespace remat::internal {

// What lies directly in the folder.
data::Listing list_folder(const std::filesystem::path& folder, const data::WantedName& is_wanted);

}  // namespace remat::internal
