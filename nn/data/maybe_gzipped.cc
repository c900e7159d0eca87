#include <remat/nn/data/maybe_gzipped.h>

#include <remat/base/check.h>

#include <zlib.h>

#include <algorithm>
#include <system_error>

namespace remat::internal {

MaybeGzipped::MaybeGzipped(const std::string& path) : file_(gzopen(path.c_str(), "rb"), gzclose) {
  require(file_ != nullptr, std::generic_category().message(errno));
}

bool MaybeGzipped::is_gzipped() const { return gzdirect(file_.get()) == 0; }

std::string MaybeGzipped::read(size_t bytes) const {
  constexpr size_t kChunk = size_t{1} << 20U;
  std::string data;
  while (data.size() < bytes) {
    const size_t start = data.size();
    const size_t wanted = std::min(kChunk, bytes - start);
    data.resize(start + wanted);
    const int got = gzread(file_.get(), data.data() + start, static_cast<unsigned>(wanted));
    int status = Z_OK;
    gzerror(file_.get(), &status);
    require(status != Z_BUF_ERROR, "it is cut off within its gzip stream");
    require(got >= 0 && status == Z_OK, "its gzip stream is damaged, or it cannot be read");
    data.resize(start + static_cast<size_t>(got));
    if (static_cast<size_t>(got) < wanted) break;
  }
  return data;
}

}  // namespace remat::internal
