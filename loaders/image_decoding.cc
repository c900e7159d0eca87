// Both libraries report errors by longjmp, so the functions that call setjmp own nothing that needs destroying.
#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <csetjmp>
#include <cstdio>
#include <cstring>

#include <remat/base/check.h>
#include <remat/loaders/image_internals.h>

#if REMAT_WITH_JPEG
#include <jpeglib.h>
// After jpeglib.h.
#include <jerror.h>
#endif
#if REMAT_WITH_PNG
#include <png.h>
#endif

namespace remat::data {

using internal::require;

namespace {

struct Request {
  bool levels;
  int64_t least_side = INT32_MAX;
  bool only_16_bits = false;
  ChooseCrop choose{};

  Crop crop_of(const internal::ImageFile& file) const {
    const Crop crop = choose ? choose({.height = file.height, .width = file.width, .file = file}) : Crop{};
    internal::require_crop(crop);
    return crop;
  }
};

[[maybe_unused]] constexpr std::string_view kExifMark("Exif\0\0", 6);

[[maybe_unused]] void require_modest_size(int64_t height, int64_t width) {
  require(height <= (int64_t{1} << 27U) / width, "it has ", width, " x ", height, " pixels, above the limit of 2^27");
}

#if REMAT_WITH_JPEG
struct JpegErrors : jpeg_error_mgr {
  std::jmp_buf exit;
  std::array<char, JMSG_LENGTH_MAX> message;
};

[[noreturn]] void leave_jpeg(j_common_ptr decoder) {
  auto* errors = static_cast<JpegErrors*>(decoder->err);
  errors->format_message(decoder, errors->message.data());
  std::longjmp(errors->exit, 1);
}

// libjpeg-turbo takes its fast path only while 3 KB of input are at hand, and its own reader holds 4 KB.
struct JpegInput {
  FILE* file;
  std::vector<JOCTET> bytes = std::vector<JOCTET>(size_t{1} << 16U);

  static boolean refill(j_decompress_ptr decoder) {
    auto& [file, bytes] = *static_cast<JpegInput*>(decoder->client_data);
    decoder->src->next_input_byte = bytes.data();
    decoder->src->bytes_in_buffer = std::fread(bytes.data(), 1, bytes.size(), file);
    if (decoder->src->bytes_in_buffer == 0) ERREXIT(decoder, JWRN_JPEG_EOF);
    return TRUE;
  }
};

// The rows, or the columns, that are decoded.
struct Stretch {
  JDIMENSION first;
  JDIMENSION count;

  // Those that resizing a crop to `side` reads. Its filter reaches past the crop by less than one pixel of the result.
  // And the colours at a cut edge differ, since they are stored at a lower resolution.
  static Stretch around(double begin, double share, double size, int64_t side) {
    constexpr double kColourMargin = 4;
    const double margin = share * size / static_cast<double>(side) + kColourMargin;
    const auto first = static_cast<JDIMENSION>(std::clamp(begin * size - margin, 0.0, std::ceil(size) - 1));
    const double end = std::clamp<double>(std::ceil((begin + share) * size + margin), first + 1, std::ceil(size));
    return {first, static_cast<JDIMENSION>(end) - first};
  }

  // From shares of `size` to shares of these.
  void restate(double& begin, double& share, double size) const {
    if (count == size) return;
    begin = (begin * size - first) / count;
    share = share * size / count;
  }
};

// Sets the decoder to the crop's columns and first row, and returns how many rows it needs.
JDIMENSION narrow_to(jpeg_decompress_struct& decoder, Crop& crop, [[maybe_unused]] int64_t side) {
  // At a reduced scale, the image may end within the last row and column.
  const double height = static_cast<double>(decoder.image_height) / decoder.scale_denom;
  const double width = static_cast<double>(decoder.image_width) / decoder.scale_denom;
#ifdef LIBJPEG_TURBO_VERSION
  const Stretch rows = Stretch::around(crop.top, crop.height, height, side);
  Stretch columns = Stretch::around(crop.left, crop.width, width, side);
  jpeg_crop_scanline(&decoder, &columns.first, &columns.count);  // it widens them to whole blocks
  jpeg_skip_scanlines(&decoder, rows.first);
#else
  const Stretch rows{0, decoder.output_height};
  const Stretch columns{0, decoder.output_width};
#endif
  rows.restate(crop.top, crop.height, height);
  columns.restate(crop.left, crop.width, width);
  return rows.count;
}

// No coded data holds these two bytes.
bool has_end_mark(FILE* file) {
  const bool has_it = std::fseek(file, -2, SEEK_END) == 0 && std::fgetc(file) == 0xFF && std::fgetc(file) == JPEG_EOI;
  if (std::fseek(file, 0, SEEK_SET) != 0) throw Error(std::generic_category().message(errno));
  return has_it;
}

bool decode_jpeg(jpeg_decompress_struct& decoder, JpegErrors& errors, FILE* file, const Request& request,
                 ImagePart& part) {
  if (setjmp(errors.exit) != 0) return false;
  const bool is_whole = has_end_mark(file);
  jpeg_create_decompress(&decoder);
  jpeg_stdio_src(&decoder, file);
  decoder.src->fill_input_buffer = JpegInput::refill;
  jpeg_save_markers(&decoder, JPEG_APP0 + 1, 0xFFFF);
  jpeg_read_header(&decoder, TRUE);
  require_modest_size(decoder.image_height, decoder.image_width);
  decoder.out_color_space = request.levels ? JCS_GRAYSCALE : decoder.num_components == 4 ? JCS_CMYK : JCS_RGB;
  auto& [image, crop] = part;
  image.file = {decoder.image_height, decoder.image_width, true};
  for (jpeg_saved_marker_ptr marker = decoder.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (image.file.exif.empty() && data.starts_with(kExifMark)) image.file.exif = data;
  }
  crop = request.crop_of(image.file);
  const double shorter_side = std::min(crop.height * decoder.image_height, crop.width * decoder.image_width);
  decoder.scale_num = decoder.scale_denom = 1;
  while (decoder.scale_denom < 8 && shorter_side / (2 * decoder.scale_denom) >= static_cast<double>(request.least_side))
    decoder.scale_denom *= 2;
  jpeg_start_decompress(&decoder);
  const JDIMENSION rows = narrow_to(decoder, crop, request.least_side);
  image.height = rows;
  image.width = decoder.output_width;
  image.channels = decoder.output_components;
  const auto row_bytes = static_cast<size_t>(image.width * image.channels);
  const auto read_into = [&](size_t row) {
    JSAMPROW start = image.bytes.data() + row * row_bytes;
    jpeg_read_scanlines(&decoder, &start, 1);
  };
  image.bytes.resize((rows + 1) * row_bytes);
  for (size_t row = 0; row < rows; ++row) read_into(row);
  // A cut-off file must fail for every crop. The loader remembers failures, so else a batch would depend on earlier
  // ones.
  while (!is_whole && decoder.output_scanline < decoder.output_height) read_into(rows);
  image.bytes.resize(rows * row_bytes);
  return true;
}

// Adobe's files, which are nearly all, store each ink inverted.
void inks_to_rgb(Image& image, bool inverted) {
  const auto light = [&](size_t at) { return inverted ? image.bytes[at] : 255 - image.bytes[at]; };
  for (size_t pixel = 0; 4 * pixel < image.bytes.size(); ++pixel) {
    const int white = light(4 * pixel + 3);
    for (size_t i = 0; i < 3; ++i)
      image.bytes[3 * pixel + i] = static_cast<uint8_t>((light(4 * pixel + i) * white + 127) / 255);
  }
  image.channels = 3;
  image.bytes.resize(image.bytes.size() / 4 * 3);
}

ImagePart read_jpeg(FILE* file, const Request& request) {
  JpegErrors errors{};
  jpeg_decompress_struct decoder{};
  decoder.err = jpeg_std_error(&errors);
  errors.error_exit = leave_jpeg;
  // Stray bytes and the like are common and harmless.
  errors.emit_message = [](j_common_ptr /*decoder*/, int /*level*/) {};
  JpegInput input{file};
  decoder.client_data = &input;
  const absl::Cleanup destroy = [&] { jpeg_destroy_decompress(&decoder); };
  ImagePart part;
  if (!decode_jpeg(decoder, errors, file, request, part)) throw Error(errors.message.data());
  if (part.image.channels == 4) inks_to_rgb(part.image, decoder.saw_Adobe_marker != 0);
  return part;
}
#else
ImagePart read_jpeg(FILE* /*file*/, const Request& /*request*/) {
  throw Error("this program was built without libjpeg");
}
#endif

#if REMAT_WITH_PNG
bool decode_png(png_structp decoder, png_infop info, FILE* file, const Request& request, Image& image) {
  if (setjmp(png_jmpbuf(decoder)) != 0) return false;
  png_init_io(decoder, file);
  png_read_info(decoder, info);
  require_modest_size(png_get_image_height(decoder, info), png_get_image_width(decoder, info));
  const int colours = png_get_color_type(decoder, info);
  const bool has_words = png_get_bit_depth(decoder, info) == 16;
  if (request.only_16_bits && !has_words) return true;
  if (std::endian::native == std::endian::little) png_set_swap(decoder);
  png_set_strip_alpha(decoder);
  if (request.levels) {
    png_set_packing(decoder);
    if (colours == PNG_COLOR_TYPE_RGB || colours == PNG_COLOR_TYPE_RGB_ALPHA)
      png_set_rgb_to_gray_fixed(decoder, PNG_ERROR_ACTION_ERROR, -1, -1);
  } else {
    png_set_expand(decoder);
    png_set_gray_to_rgb(decoder);
  }
  const int passes = png_set_interlace_handling(decoder);
  png_read_update_info(decoder, info);
  image = {png_get_image_height(decoder, info), png_get_image_width(decoder, info), png_get_channels(decoder, info)};
  image.file = {image.height, image.width};
  png_bytep exif = nullptr;
  if (png_uint_32 length = 0; png_get_eXIf_1(decoder, info, &length, &exif) != 0)
    image.file.exif.append(kExifMark).append(exif, exif + length);
  const auto values = static_cast<size_t>(image.height * image.width * image.channels);
  has_words ? image.words.resize(values) : image.bytes.resize(values);
  png_bytep first = has_words ? reinterpret_cast<png_bytep>(image.words.data()) : image.bytes.data();
  const auto row_bytes = static_cast<int64_t>(png_get_rowbytes(decoder, info));
  for (int64_t row = 0; row < passes * image.height; ++row)
    png_read_row(decoder, first + row % image.height * row_bytes, nullptr);
  return true;
}

Image read_png(FILE* file, const Request& request) {
  std::string message;
  const auto on_error = [](png_structp decoder, png_const_charp text) {
    *static_cast<std::string*>(png_get_error_ptr(decoder)) = text;
    png_longjmp(decoder, 1);
  };
  png_structp decoder =
      png_create_read_struct(PNG_LIBPNG_VER_STRING, &message, on_error, [](png_structp, png_const_charp) {});
  png_infop info = png_create_info_struct(decoder);
  const absl::Cleanup destroy = [&] { png_destroy_read_struct(&decoder, &info, nullptr); };
  require(info != nullptr, "libpng could not start");
  Image image;
  if (!decode_png(decoder, info, file, request, image))
    throw Error(message == "Read Error" ? "it is cut off" : message);
  return image;
}
#else
Image read_png(FILE* /*file*/, const Request& /*request*/) { throw Error("this program was built without libpng"); }
#endif

ImagePart read_image(const std::filesystem::path& path, const Request& request) {
  FILE* file = std::fopen(path.c_str(), "rb");
  if (file == nullptr) throw Error(std::generic_category().message(errno));
  const absl::Cleanup close = [&] { std::fclose(file); };
  std::string start(4, '\0');
  start.resize(std::fread(start.data(), 1, start.size(), file));
  if (std::fseek(file, 0, SEEK_SET) != 0) throw Error(std::generic_category().message(errno));
  if (start.starts_with("\xFF\xD8")) return request.only_16_bits ? ImagePart() : read_jpeg(file, request);
  require(start == "\x89PNG", start.empty() ? "it is empty" : "it is neither JPEG nor PNG");
  Image image = read_png(file, request);
  const Crop crop = request.crop_of(image.file);
  return {std::move(image), crop};
}

void make_bytes_of_words(Image& image, int bits) {
  if (image.words.empty()) return;
  const int white = image.white = (1 << bits) - 1;
  image.bytes.resize(image.words.size());
  std::transform(image.words.begin(), image.words.end(), image.bytes.begin(),
                 [&](int word) { return static_cast<uint8_t>((255 * std::min(word, white) + white / 2) / white); });
}

}  // namespace

bool is_image_name(const std::filesystem::path& path) {
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  return extension == ".jpg" || extension == ".jpeg" || extension == ".jpe" || extension == ".jfif" ||
         extension == ".png";
}

Image read_colours(const std::filesystem::path& path, int64_t least_side, int bits) {
  return read_colours(path, ChooseCrop(), std::max<int64_t>(least_side, 1), bits).image;
}

ImagePart read_colours(const std::filesystem::path& path, const ChooseCrop& choose, int64_t side, int bits) {
  require(side >= 1, "an image's side must be at least 1, got ", side);
  ImagePart part = read_image(path, {.levels = false, .least_side = side, .choose = choose});
  make_bytes_of_words(part.image, bits > 0 ? bits : internal::bits_in_use(part.image));
  return part;
}

}  // namespace remat::data

namespace remat::internal {

data::Image read_levels(const std::filesystem::path& path) {
  data::Image image = data::read_image(path, {.levels = true}).image;
  data::make_bytes_of_words(image, 8);
  return image;
}

data::Image read_if_16_bits(const std::filesystem::path& path) {
  return data::read_image(path, {.levels = false, .only_16_bits = true}).image;
}

int highest_word(const data::Image& image) {
  return image.words.empty() ? 0 : *std::max_element(image.words.begin(), image.words.end());
}

int bits_in_use(const data::Image& image) {
  const auto bits = static_cast<int>(std::bit_width(static_cast<unsigned>(highest_word(image))));
  return image.words.empty() ? 0 : std::max(8, bits + bits % 2);
}

}  // namespace remat::internal
