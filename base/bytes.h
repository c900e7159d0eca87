#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace remat {

// Reads "2GiB", "2 GB", "1.5g", "512M" or plain bytes, in either case. KB, MB, GB and TB are powers of 1,000; KiB to
// TiB and the bare letters are powers of 1,024.
size_t parse_bytes(std::string_view text);

// "512 B", "1.50 GiB".
std::string format_bytes(size_t bytes);

}  // namespace remat
