// The format: the header's length as 8 little-endian bytes, a JSON header, then each tensor's bytes in row-major order.
#include <remat/nn/files/safetensors.h>

#include <remat/base/atomic_file.h>
#include <remat/base/json_text.h>
#include <remat/nn/files/bounded_json.h>
#include <remat/nn/files/stored_dtypes.h>
#include <remat/ops/common.h>
#include <remat/runtime/recording/dry_run.h>
#include <remat/runtime/tensor/memory.h>
#include <remat/runtime/tensor/transfer.h>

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

std::string read_bytes(std::ifstream& in, uint64_t begin, uint64_t bytes) {
  std::string buffer(bytes, '\0');
  in.seekg(static_cast<std::streamoff>(begin)).read(buffer.data(), static_cast<std::streamsize>(bytes));
  require(!in.fail(), "it is cut off, or cannot be read");
  return buffer;
}

WeightSource source_for(const Entry& entry, const std::shared_ptr<std::ifstream>& in, uint64_t data_begin,
                        size_t memory_bytes) {
  const auto read = [in, memory_bytes, name = entry.name, stored = entry.stored, begin = data_begin + entry.begin](
                        int64_t first, int64_t count) {
    const Spec spec = contiguous_spec(count, stored->dtype);
    require(spec.bytes() <= memory_bytes, "the tensor \"", name, "\" is larger than the memory");
    const std::string bytes = stored->decode(read_bytes(*in, begin + static_cast<uint64_t>(first) * stored->bytes,
                                                        static_cast<uint64_t>(count) * stored->bytes));
    return upload(kCPU, spec, bytes.data());
  };
  return {entry.spec.sizes, {}, read};
}

StoredFile open_file(const std::string& path) {
  std::error_code error;
  const uint64_t file_bytes = std::filesystem::file_size(path, error);
  require(!error, error.message());
  const auto in = std::make_shared<std::ifstream>(path, std::ios::binary);
  require(in->is_open(), std::generic_category().message(errno));

  uint64_t header_bytes = 0;
  std::string buffer = read_bytes(*in, 0, sizeof header_bytes);
  require(!buffer.starts_with("PK\3\4"),
          "it is a zip file, such as PyTorch's .pth, not safetensors; tools/pth_to_safetensors.py converts those");
  require(buffer != "version ", "it is a Git LFS pointer, not the weights themselves");
  std::memcpy(&header_bytes, buffer.data(), sizeof header_bytes);
  require(header_bytes <= kLargestHeader, "its header claims ", header_bytes,
          " bytes, above the limit of 32 MiB; is it a safetensors file?");
  require(header_bytes <= file_bytes - sizeof header_bytes, "it is cut off within its header");
  buffer = read_bytes(*in, sizeof header_bytes, header_bytes);

  StoredFile file;
  file.has_sorted_fields = buffer.find(R"(":{"data_offsets":[)") != std::string::npos;
  std::vector<Entry> entries;
  const json header = parse_bounded_json(buffer, 4, "its header");
  require(header.is_object(), "its header is not a JSON object");
  for (const auto& item : header.items()) {
    if (item.key() == kMetadataKey) {
      file.metadata = parse_metadata(item.value());
    } else {
      entries.push_back(parse_entry(item.key(), item.value()));
    }
  }
  require_tiling(entries, file_bytes - sizeof header_bytes - header_bytes);
  const size_t memory_bytes = stats(kCPU).budget_bytes;
  for (const Entry& entry : entries) {
    file.tensors.insert(entry.name, source_for(entry, in, sizeof header_bytes + header_bytes, memory_bytes));
  }
  return file;
}

// Member by member, since an ordered_json object searches all its members at each insertion.
class ObjectText {
 public:
  void add(const std::string& name, const std::string& value) {
    const std::string key = json_text(name);
    require(keys_.insert(key).second, "its header would name ", key, " twice: bytes that are not UTF-8 become U+FFFD");
    members_.append(members_.empty() ? "" : ",").append(key).append(":").append(value);
  }
  std::string text() const { return "{" + members_ + "}"; }

 private:
  std::set<std::string> keys_;
  std::string members_;
};

std::string header_of(const std::vector<NamedTensors::Item>& items, const Metadata& metadata,
                      const std::string& path) try {
  ObjectText header;
  ObjectText notes;
  for (const auto& [name, value] : metadata) notes.add(name, json_text(value));
  if (!metadata.empty()) header.add(kMetadataKey, notes.text());
  size_t offset = 0;
  for (const auto& [name, tensor] : items) {
    require(name != kMetadataKey, "a tensor cannot be named ", kMetadataKey);
    header.add(name, json_text({{"dtype", stored_code(tensor.dtype())},
                                {"shape", tensor.sizes().vec()},
                                {"data_offsets", {offset, offset + tensor.nbytes()}}}));
    offset += tensor.nbytes();
  }
  std::string text = header.text();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  require(text.size() <= kLargestHeader, "its header would be above the limit of 32 MiB");
  return text;
} catch (const Error& error) {
  fail("cannot write ", path, ": ", error.what());
}

}  // namespace

std::string internal::as_stored(const std::string& text) { return json::parse(json_text(text)); }

StoredFile internal::open_safetensors(const std::string& path) {
  return naming_file(path, [&] { return open_file(path); });
}

NamedTensors internal::read_whole(const WeightSources& tensors) {
  NamedTensors whole;
  for (const auto& [name, source] : tensors) {
    const Tensor flat = source.read(0, contiguous_spec(source.sizes(), kUInt8).numel());
    whole.insert(name, alias(flat, contiguous_spec(source.sizes(), flat.dtype())));
  }
  return whole;
}

Metadata load_metadata(const std::string& path) { return open_safetensors(path).metadata; }

TensorFile load_safetensors(const std::string& path) {
  const StoredFile file = open_safetensors(path);
  return {naming_file(path, [&] { return read_whole(file.tensors); }), file.metadata};
}

std::string internal::bytes_of(const Tensor& tensor) {
  std::string bytes(tensor.nbytes(), '\0');
  TensorAccess::read(tensor, bytes.data());
  return bytes;
}

void save_safetensors(const TensorFile& file, const std::string& path) { write_safetensors(file, path, bytes_of); }

void internal::write_safetensors(const TensorFile& file, const std::string& path, ReadBytes read) {
  require(!is_dry_run(), "cannot save ", path, " in a dry run, whose tensors have no values");
  // Wide elements go first, so that every tensor is aligned for readers that map the file.
  std::vector<NamedTensors::Item> items(file.tensors.begin(), file.tensors.end());
  std::stable_sort(items.begin(), items.end(), [](const auto& a, const auto& b) {
    return element_size(a.value().dtype()) > element_size(b.value().dtype());
  });
  const std::string text = header_of(items, file.metadata, path);

  AtomicFile out(path);
  const uint64_t header_bytes = text.size();
  out.write({reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes});
  out.write(text);
  for (const auto& [name, tensor] : items) out.write(read(tensor));
  out.commit();
}

}  // namespace remat
