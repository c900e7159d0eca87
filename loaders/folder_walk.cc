#include <remat/loaders/folder_walk.h>

#include <algorithm>
#include <deque>
#include <iostream>
#include <set>

namespace remat::data {
namespace {

namespace fs = std::filesystem;

bool is_hidden(const fs::path& path) {
  return path.filename().string().starts_with('.') || path.filename() == "__MACOSX";
}

// Whether the link's target holds the link, or any folder on the way to it. Following photos/cat/up -> photos would
// make cats of the dogs.
bool leads_back_up(const fs::path& link) {
  std::error_code ignored;
  const fs::path target = fs::canonical(link, ignored);
  for (fs::path above = fs::absolute(link).parent_path(); above.has_relative_path(); above = above.parent_path()) {
    const fs::path real = fs::canonical(above, ignored);
    if (std::mismatch(target.begin(), target.end(), real.begin(), real.end()).first == target.end()) return true;
    if (above.filename() == "..") break;  // what is named before it does not hold the link
  }
  return false;
}

void sort_listing(Listing& listing) {
  for (auto* paths : {&listing.files, &listing.folders, &listing.faults}) std::sort(paths->begin(), paths->end());
}

}  // namespace

void Listing::warn_of_faults() const {
  for (const std::string& fault : faults) std::cerr << "warning: skipping " << fault << '\n';
}

Listing walk_folder(const fs::path& folder, const WantedName& is_wanted) {
  Listing all;
  std::set<fs::path> entered;
  for (std::deque<fs::path> waiting{folder}; !waiting.empty();) {
    const fs::path next = std::move(waiting.front());
    waiting.pop_front();
    std::error_code unresolved;
    if (!entered.insert(fs::canonical(next, unresolved)).second && !unresolved) continue;
    const Listing listing = internal::list_folder(next, is_wanted);
    all.files.insert(all.files.end(), listing.files.begin(), listing.files.end());
    all.faults.insert(all.faults.end(), listing.faults.begin(), listing.faults.end());
    // Links wait for the real folders, so that a file goes by its real name where it has one.
    for (const std::string& inner : listing.folders)
      fs::is_symlink(inner, unresolved) ? waiting.emplace_back(inner) : waiting.emplace_front(inner);
  }
  sort_listing(all);
  return all;
}

}  // namespace remat::data

remat::data::Listing remat::internal::list_folder(const std::filesystem::path& folder,
                                                  const data::WantedName& is_wanted) {
  namespace fs = std::filesystem;
  data::Listing listing;
  std::error_code unreadable;
  for (fs::directory_iterator entry(folder, unreadable), end; entry != end; entry.increment(unreadable)) {
    const fs::path& path = entry->path();
    if (data::is_hidden(path)) continue;
    std::error_code broken;
    if (entry->is_directory(broken)) {
      if (entry->is_symlink(broken) && data::leads_back_up(path)) {
        listing.faults.push_back(path.string() + ": it links to a folder above itself");
      } else {
        listing.folders.push_back(path);
      }
    } else if (is_wanted(path)) {
      if (broken || entry->is_regular_file(broken)) listing.files.push_back(path);
    } else if (broken) {
      listing.faults.push_back(path.string() + ": " + broken.message());
    }
  }
  if (unreadable) listing.faults.push_back(folder.string() + ": " + unreadable.message());
  data::sort_listing(listing);
  return listing;
}
