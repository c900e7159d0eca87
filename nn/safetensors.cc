// The format: the header's length as 8 little-endian bytes, a JSON header, then each tensor's bytes in row-major order.
#include <remat/nn/serialize.h>
#include <remat/nn/stored_dtypes.h>
#include <remat/ops/common.h>
#include <remat/runtime/atomic_file.h>
#include <remat/runtime/forecast.h>
#include <remat/runtime/memory.h>
#include <remat/runtime/transfer.h>

#include <nlohmann/json.hpp>

#include <bit>
#include <fstream>
#include <set>

namespace remat {
namespace {

using namespace internal;
using nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kLargestHeader = uint64_t{32} << 20U;
constexpr const char* kMetadataKey = "__metadata__";

struct Entry {
  std::string name;
  Spec spec;
  const StoredDType* stored;
  uint64_t begin = 0;

  uint64_t bytes() const { return static_cast<uint64_t>(spec.numel()) * stored->bytes; }
};

json parse_header(const std::string& text) {
  std::set<std::string> names;
  const auto check = [&](int depth, json::parse_event_t event, const json& parsed) {
    require(depth <= 3, "its header is nested too deeply");
    if (event == json::parse_event_t::key && depth == 1) {
      require(names.insert(parsed.get<std::string>()).second, "its header names ", parsed.dump(), " twice");
    }
    return true;
  };
  try {
    json header = json::parse(text, check);
    require(header.is_object(), "its header is not a JSON object");
    return header;
  } catch (const json::exception& error) {
    fail("its header is not valid JSON: ", std::string_view(error.what()).substr(0, 200));
  }
}

std::vector<int64_t> whole_numbers(const json& tensor, const char* key) {
  const auto found = tensor.find(key);
  require(found != tensor.end() && found->is_array(), "has no ", key, " list");
  std::vector<int64_t> numbers;
  for (const json& number : *found) {
    require(number.is_number_unsigned() && number.get<uint64_t>() <= INT64_MAX, "has something in its ", key,
            " that is not a size");
    numbers.push_back(number.get<int64_t>());
  }
  return numbers;
}

Entry parse_entry(const std::string& name, const json& tensor) try {
  require(tensor.is_object() && tensor.contains("dtype") && tensor["dtype"].is_string(), "has no dtype");
  const StoredDType* stored = find_stored_dtype(tensor["dtype"].get<std::string>());
  if (stored == nullptr)
    fail("has the dtype ", tensor["dtype"].dump().substr(0, 40), "; supported are ", list_stored_dtypes());
  Entry entry{name, contiguous_spec(whole_numbers(tensor, "shape"), stored->dtype), stored};
  const std::vector<int64_t> offsets = whole_numbers(tensor, "data_offsets");
  require(offsets.size() == 2 && offsets[1] - offsets[0] == static_cast<int64_t>(entry.bytes()), "needs ",
          entry.bytes(), " bytes for shape ", entry.spec.sizes, ", which its data_offsets do not span");
  entry.begin = static_cast<uint64_t>(offsets[0]);
  return entry;
} catch (const Error& error) {
  fail("the tensor \"", name.substr(0, 200), "\": ", error.what());
}

Metadata parse_metadata(const json& object) {
  require(object.is_object() || object.is_null(), "its metadata is not a JSON object");
  Metadata metadata;
  for (const auto& item : object.items()) {
    require(item.value().is_string(), "the metadata \"", item.key().substr(0, 200), "\" is not a string");
    metadata[item.key()] = item.value().get<std::string>();
  }
  return metadata;
}

// Sorts the entries, and checks that they use each byte of the data once.
void require_tiling(std::vector<Entry>& entries, uint64_t data_bytes) {
  std::stable_sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
    return std::pair(a.begin, a.bytes()) < std::pair(b.begin, b.bytes());
  });
  uint64_t end = 0;
  for (const Entry& entry : entries) {
    require(entry.begin == end, "the tensor \"", entry.name,
            entry.begin < end ? "\" overlaps another" : "\" follows a gap");
    end += entry.bytes();
    require(end <= data_bytes, "it is cut off: the tensor \"", entry.name, "\" ends at byte ", end,
            " of the data, but there are only ", data_bytes);
  }
  require(end == data_bytes, "it has ", data_bytes - end, " bytes after its last tensor");
}

TensorFile read_file(const std::string& path) {
  std::error_code error;
  const uint64_t file_bytes = std::filesystem::file_size(path, error);
  require(!error, error.message());
  std::ifstream in(path, std::ios::binary);
  require(in.is_open(), std::generic_category().message(errno));
  std::string buffer;
  const auto read = [&](uint64_t bytes) {
    buffer.resize(bytes);
    require(!in.read(buffer.data(), static_cast<std::streamsize>(bytes)).fail(), "it is cut off, or cannot be read");
  };

  uint64_t header_bytes = 0;
  read(sizeof header_bytes);
  require(!buffer.starts_with("PK\3\4"),
          "it is a zip file, such as PyTorch's .pth, not safetensors; tools/pth_to_safetensors.py converts those");
  require(buffer != "version ", "it is a Git LFS pointer, not the weights themselves");
  std::memcpy(&header_bytes, buffer.data(), sizeof header_bytes);
  require(header_bytes <= kLargestHeader, "its header claims ", header_bytes,
          " bytes, above the limit of 32 MiB; is it a safetensors file?");
  require(header_bytes <= file_bytes - sizeof header_bytes, "it is cut off within its header");
  read(header_bytes);

  TensorFile file;
  std::vector<Entry> entries;
  const json header = parse_header(buffer);
  for (const auto& item : header.items()) {
    if (item.key() == kMetadataKey) {
      file.metadata = parse_metadata(item.value());
    } else {
      entries.push_back(parse_entry(item.key(), item.value()));
    }
  }
  require_tiling(entries, file_bytes - sizeof header_bytes - header_bytes);
  for (const Entry& entry : entries) {
    require(entry.spec.bytes() <= stats(kCPU).budget_bytes, "the tensor \"", entry.name,
            "\" is larger than the memory");
    read(entry.bytes());
    buffer = entry.stored->decode(std::move(buffer));
    file.tensors.insert(entry.name, upload(kCPU, entry.spec, buffer.data()));
  }
  return file;
}

}  // namespace

TensorFile load_safetensors(const std::string& path) try { return read_file(path); } catch (const OutOfMemory&) {
  throw;
} catch (const Error& error) {
  fail("cannot load ", path, ": ", error.what());
}

void save_safetensors(const TensorFile& file, const std::string& path) {
  require(!is_dry_run(), "cannot save ", path, " in a dry run, whose tensors have no values");
  // Wide elements go first, so that every tensor is aligned for readers that map the file.
  std::vector<NamedTensors::Item> items(file.tensors.begin(), file.tensors.end());
  std::stable_sort(items.begin(), items.end(), [](const auto& a, const auto& b) {
    return element_size(a.value().dtype()) > element_size(b.value().dtype());
  });
  json header = json::object();
  if (!file.metadata.empty()) header[kMetadataKey] = file.metadata;
  size_t offset = 0;
  for (const auto& [name, tensor] : items) {
    require(name != kMetadataKey, "cannot write ", path, ": a tensor cannot be named ", kMetadataKey);
    header[name] = {{"dtype", stored_code(tensor.dtype())},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const json::exception&) {
    fail("cannot write ", path, ": a name or some metadata is not UTF-8");
  }
  text.resize((text.size() + 7) / 8 * 8, ' ');
  require(text.size() <= kLargestHeader, "cannot write ", path, ": its header would be above the limit of 32 MiB");

  AtomicFile out(path);
  const uint64_t header_bytes = text.size();
  out.write({reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes});
  out.write(text);
  for (const auto& [name, tensor] : items) {
    std::string bytes(tensor.nbytes(), '\0');
    TensorAccess::read(tensor, bytes.data());
    out.write(bytes);
  }
  out.commit();
}

}  // namespace remat
