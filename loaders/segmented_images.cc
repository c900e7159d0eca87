#include <remat/loaders/segmented_images.h>

#include <algorithm>
#include <tuple>

#include <remat/base/check.h>
#include <remat/loaders/colour_reader.h>
#include <remat/loaders/folder_walk.h>
#include <remat/loaders/image_internals.h>
#include <remat/loaders/sample_warnings.h>

namespace remat::data {

using internal::concat;
using internal::kUpright;
using internal::orientation_of;
using internal::require;
using internal::set_upright;

namespace {

namespace fs = std::filesystem;

struct Classes {
  int64_t count;
  const char* argument_name;
};

template <class Level>
std::vector<uint8_t> classes_of(const std::vector<Level>& levels, const Classes& classes, bool is_lossy) {
  // JPEG blurs an edge and rings around it, but the true edge stays where the level passes half of its height.
  const int ground = is_lossy ? *std::max_element(levels.begin(), levels.end()) / 2 : 0;
  std::vector<uint8_t> result(levels.size());
  std::transform(levels.begin(), levels.end(), result.begin(), [&](int level) -> uint8_t {
    if (classes.count == 2) return level > ground ? 1 : 0;
    if (level == kUnlabelled || level == UINT16_MAX) return kUnlabelled;
    require(level < classes.count, "it has the level ", level, ", but ", classes.argument_name, " is ", classes.count,
            is_lossy ? "; JPEG changes levels, so make the masks anew as PNG" : "");
    return static_cast<uint8_t>(level);
  });
  return result;
}

// With the classes as its bytes.
Image read_mask(const std::string& path, const Classes& classes) try {
  Image mask = internal::read_levels(path);
  mask.bytes =
      mask.words.empty() ? classes_of(mask.bytes, classes, mask.file.is_lossy) : classes_of(mask.words, classes, false);
  mask.words.clear();
  return mask;
} catch (const Error& error) {
  throw Error("its mask " + path + ": " + error.what());
}

struct Sides {
  int64_t width;
  int64_t height;

  Sides(const Image& image, int orientation) : width(image.file.width), height(image.file.height) {
    if (internal::swaps_sides(orientation)) std::swap(width, height);
  }
  // One may be a smaller copy of the other, with its sides rounded.
  bool has_shape_of(const Sides& other) const {
    return std::abs(width * other.height - height * other.width) < std::max({width, height, other.width, other.height});
  }
  std::string text() const { return concat(width, " x ", height); }
};

struct Pairs {
  std::vector<std::string> images;
  std::vector<std::string> masks;
};

Pairs find_pairs(const fs::path& folder) {
  require(fs::is_directory(folder / "images") && fs::is_directory(folder / "masks"), folder.string(),
          " needs the folders images and masks");
  const Listing found = walk_folder(folder / "images", is_image_name);
  found.warn_of_faults();
  // A folder of masks is listed under each name that leads to it, since several folders of images may share it.
  std::set<fs::path> listed;
  std::map<fs::path, std::string> masks_by_stem;
  Pairs pairs;
  for (const std::string& image : found.files) {
    const fs::path stem =
        (folder / "masks" / fs::path(image).lexically_relative(folder / "images")).replace_extension();
    if (listed.insert(stem.parent_path()).second) {
      for (const std::string& mask : internal::list_folder(stem.parent_path(), is_image_name).files)
        masks_by_stem[fs::path(mask).replace_extension()] = mask;
    }
    const auto mask = masks_by_stem.find(stem);
    if (mask == masks_by_stem.end()) {
      std::cerr << "warning: skipping " << image << ": no mask has its name\n";
      continue;
    }
    pairs.images.push_back(image);
    pairs.masks.push_back(mask->second);
  }
  require(!pairs.images.empty(), folder.string(), " has no JPEG or PNG image with a mask of the same name");
  return pairs;
}

class PairReader {
 public:
  PairReader(Pairs pairs, Classes classes, int64_t side, ImageDepth& depth)
      : pairs_(std::move(pairs)), classes_(classes), side_(side), colours_(pairs_.images, depth) {}

  Sample read(size_t index, StepRandom* random) {
    Image mask = read_mask(pairs_.masks[index], classes_);
    if (mask.file.is_lossy) {
      lossy_masks_.add(concat("the mask ", pairs_.masks[index], " is a JPEG file, which changes levels; ",
                              classes_.count == 2 ? "the object is what lies above half of its highest level"
                                                  : "classes are wrong near their edges"));
    }
    int photo_orientation = kUpright;
    int mask_orientation = kUpright;
    Crop crop;
    const auto choose = [&](const Image& photo) {
      std::tie(photo_orientation, mask_orientation) = orientations_that_fit(index, photo, mask);
      const Sides upright(photo, photo_orientation);
      if (random != nullptr) crop = random_crop({upright.height, upright.width}, *random);
      return internal::crop_as_stored(crop, photo_orientation);
    };
    const ImagePart part = colours_.read(pairs_.images[index], choose, side_);
    Image square = set_upright(resize(part.image, part.crop, side_), photo_orientation);
    const Image labels = resize(set_upright(std::move(mask), mask_orientation), crop, side_);
    return {set_upright(std::move(square), crop.mirrored ? internal::kMirrored : kUpright),
            {labels.bytes.begin(), labels.bytes.end()}};
  }

  const Pairs& pairs() const { return pairs_; }

  DataDigest digest() const {
    std::vector<std::string> files = pairs_.images;
    files.insert(files.end(), pairs_.masks.begin(), pairs_.masks.end());
    return digest_of(colours_.scale(), files);
  }

 private:
  // Most masks are drawn on the photo as a viewer shows it, turned as its EXIF data says. Some are made from the stored
  // pixels, and some carry a copy of the photo's EXIF data that no longer applies.
  std::pair<int, int> orientations_that_fit(size_t index, const Image& image, const Image& mask) {
    const std::optional<int> stated = orientation_of(image);
    if (!stated)
      unread_exif_.add("cannot tell whether " + pairs_.images[index] +
                       " is turned: this program was built without libexif");
    const int of_image = stated.value_or(kUpright);
    const int of_mask = orientation_of(mask).value_or(kUpright);
    for (const auto& both :
         {std::pair(of_image, of_mask), std::pair(of_image, kUpright), std::pair(kUpright, kUpright)}) {
      if (Sides(image, both.first).has_shape_of(Sides(mask, both.second))) return both;
    }
    misfits_.add(concat(pairs_.images[index], " is ", Sides(image, of_image).text(), " pixels, but its mask ",
                        pairs_.masks[index], " is ", Sides(mask, of_mask).text(), "; the mask is stretched over it"));
    return {of_image, of_mask};
  }

  Pairs pairs_;
  Classes classes_;
  int64_t side_;
  ColourReader colours_;
  SampleWarnings lossy_masks_;
  SampleWarnings misfits_;
  SampleWarnings unread_exif_;
};

}  // namespace

SampleSource segmented_images(const fs::path& folder, int64_t classes, int64_t side, ImageDepth& depth,
                              const ArgumentNames& names) {
  require(classes >= 2 && classes <= kUnlabelled, names.classes, " must be from 2 to 255");
  internal::require_side(side);
  const auto reader = std::make_shared<PairReader>(find_pairs(folder), Classes{classes, names.classes}, side, depth);
  return {reader->pairs().images,
          [reader](int64_t index, StepRandom* random) { return reader->read(static_cast<size_t>(index), random); },
          [reader] { return reader->digest(); }};
}

}  // namespace remat::data
