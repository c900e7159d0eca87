#include <remat/base/atomic_file.h>

#include <remat/base/check.h>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <system_error>

namespace remat::internal {
namespace {

constexpr mode_t kReadWrite = 0666;

std::filesystem::path temporary_name(const std::filesystem::path& target) {
  static std::atomic<int> count = 0;
  return concat(target.string(), ".partial-", getpid(), "-", count++);
}

}  // namespace

AtomicFile::AtomicFile(std::filesystem::path path) : path_(std::move(path)) {
  struct stat existing {};
  const bool exists = stat(path_.c_str(), &existing) == 0;
  if (path_.empty() || (exists && !S_ISREG(existing.st_mode))) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    std::error_code unresolved;
    target_ = std::filesystem::weakly_canonical(path_, unresolved);
    if (unresolved) target_ = path_;
    // A file with no name leaves nothing behind if the process is killed. Not every file system has them.
    if (access("/proc/self/fd", X_OK) == 0) {
      descriptor_ = open(folder().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kReadWrite);
    }
    if (descriptor_ < 0) {
      temporary_ = temporary_name(target_);
      descriptor_ = open(temporary_.c_str(), O_CREAT | O_TRUNC | O_WRONLY | O_CLOEXEC, kReadWrite);
    }
    if (descriptor_ >= 0 && exists) fchmod(descriptor_, existing.st_mode & ACCESSPERMS);
  }
  if (descriptor_ < 0) fail_with_errno();
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_with_errno();
    if (written > 0) bytes.remove_prefix(static_cast<size_t>(written));
  }
}

void AtomicFile::commit() {
  if (target_.empty()) return;
  if (fsync(descriptor_) != 0) fail_with_errno();
  if (temporary_.empty()) {
    temporary_ = temporary_name(target_);
    unlink(temporary_.c_str());
    const std::string unnamed = concat("/proc/self/fd/", descriptor_);
    if (linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) fail_with_errno();
  }
  if (rename(temporary_.c_str(), target_.c_str()) != 0) fail_with_errno();
  temporary_.clear();
  if (const int parent = open(folder().c_str(), O_RDONLY | O_CLOEXEC); parent >= 0) {
    fsync(parent);
    close(parent);
  }
}

void AtomicFile::fail_with_errno() const {
  const std::string reason = std::generic_category().message(errno);
  fail("cannot write ", path_.string(), ": ", reason);
}

std::filesystem::path AtomicFile::folder() const { return target_.has_parent_path() ? target_.parent_path() : "."; }

}  // namespace remat::internal
