#include <remat/cli/output_paths.h>

#include <remat/base/atomic_file.h>
#include <remat/base/check.h>

#include <sys/stat.h>

#include <filesystem>
#include <map>
#include <optional>
#include <variant>

namespace remat::cli {
namespace {

namespace fs = std::filesystem;

// The device and inode of a file that exists, or the place of one that does not.
using FileIdentity = std::variant<std::pair<dev_t, ino_t>, fs::path>;

// weakly_canonical() alone stops at a link whose target is yet to be written.
fs::path future_place(fs::path path) {
  constexpr int kMostLinks = 40;  // as in Linux
  std::error_code error;
  path = fs::absolute(path, error);
  for (int links = 0; links < kMostLinks && fs::is_symlink(path, error); ++links)
    path = path.parent_path() / fs::read_symlink(path, error);
  const fs::path resolved = fs::weakly_canonical(path, error);
  return error ? path : resolved;
}

std::optional<FileIdentity> identity_of(const std::string& path) {
  if (path.empty()) return std::nullopt;
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return future_place(path);
  return S_ISREG(status.st_mode) ? std::optional<FileIdentity>(std::pair(status.st_dev, status.st_ino)) : std::nullopt;
}

}  // namespace

void require_writable(const NamedPaths& outputs) {
  NamedPaths earlier;
  for (const NamedPath& output : outputs) {
    require_apart(earlier, output);
    earlier.push_back(output);
    // Opening a pipe would wait for its reader, and closing it would end the reader's input.
    if (!output.path.empty() && !fs::is_fifo(output.path)) internal::AtomicFile{output.path};
  }
}

void require_apart(const NamedPaths& outputs, const NamedPath& kept) { require_apart(outputs, kept.name, {kept.path}); }

void require_apart(const NamedPaths& outputs, const std::string& name, const std::vector<std::string>& kept) {
  std::map<FileIdentity, const NamedPath*> written;
  for (const NamedPath& output : outputs) {
    if (const std::optional<FileIdentity> identity = identity_of(output.path)) written.emplace(*identity, &output);
  }
  for (const std::string& path : kept) {
    const std::optional<FileIdentity> identity = identity_of(path);
    const auto same = identity ? written.find(*identity) : written.end();
    if (same == written.end()) continue;
    internal::fail(same->second->name, " ", same->second->path, " would destroy ", name, " ", path,
                   ", which is the same file; give it another name");
  }
}

}  // namespace remat::cli
