// Folders of images and masks, and files of text, as people keep them.
#include <zlib.h>

#include <numeric>

#include <remat/loaders.h>
#include <remat/loaders/image_internals.h>
#include "support/device_test.h"

namespace remat::testing {
namespace {

namespace fs = std::filesystem;

std::string big_endian(uint64_t number, int bytes) {
  std::string text;
  while (bytes-- > 0) text += static_cast<char>(number >> (8 * bytes));
  return text;
}

// A TIFF header and one directory, whose one entry is the orientation.
std::string exif_with_orientation(int orientation) {
  return "MM" + big_endian(42, 2) + big_endian(8, 4) + big_endian(1, 2) + big_endian(0x112, 2) + big_endian(3, 2) +
         big_endian(1, 4) + big_endian(orientation, 2) + big_endian(0, 6);
}

std::string turned_jpeg(std::string jpeg, int orientation) {
  const std::string exif = "Exif" + big_endian(0, 2) + exif_with_orientation(orientation);
  return jpeg.insert(2, "\xFF\xE1" + big_endian(exif.size() + 2, 2) + exif);
}

struct GreyPng {
  int width;
  int height;
  std::function<int(int y, int x)> level = [](int /*y*/, int /*x*/) { return 1; };
  int bits = 8;
  int orientation = 0;  // none

  std::string bytes() const {
    const auto chunk = [](const std::string& body) {
      return big_endian(body.size() - 4, 4) + body +
             big_endian(crc32_z(0, reinterpret_cast<const Bytef*>(body.data()), body.size()), 4);
    };
    std::string rows;
    for (int y = 0; y < height; ++y) {
      rows += '\0';
      for (int x = 0; x < width; ++x) rows += big_endian(level(y, x), bits / 8);
    }
    uLongf size = compressBound(rows.size());
    std::string packed(size, '\0');
    compress(reinterpret_cast<Bytef*>(packed.data()), &size, reinterpret_cast<const Bytef*>(rows.data()), rows.size());
    return "\x89PNG\r\n\x1A\n" +
           chunk("IHDR" + big_endian(width, 4) + big_endian(height, 4) + big_endian(bits, 1) + big_endian(0, 4)) +
           (orientation == 0 ? "" : chunk("eXIf" + exif_with_orientation(orientation))) +
           chunk("IDAT" + packed.substr(0, size)) + chunk("IEND");
  }
};

class DataSets : public ::testing::Test {
 protected:
  void SetUp() override {
    for (const char* name : {"baseline.jpg", "alpha.png"}) {
      if (error_of([&] { data::read_colours(samples / name); }).find("built without") != std::string::npos)
        GTEST_SKIP() << "NO LIBRARY for " << name;
    }
  }

  static bool reads_exif() { return internal::orientation_of({.file = {.exif = "Exif"}}).has_value(); }

  std::string sample_bytes(const std::string& name) const {
    fs::copy_file(samples / name, root / name, fs::copy_options::skip_existing);
    return folder.read(name);
  }

  std::string put(const std::string& name, const std::string& bytes = GreyPng{4, 4}.bytes()) const {
    fs::create_directories((root / name).parent_path());
    return folder.write(name, bytes);
  }

  void link(const std::string& name, const std::string& target) const { fs::create_symlink(target, root / name); }

  template <class Work>
  auto noting_warnings(const Work& work) {
    ::testing::internal::CaptureStderr();
    ::testing::internal::CaptureStdout();
    const std::shared_ptr<void> stop(nullptr, [&](void* /*nothing*/) {
      ::testing::internal::GetCapturedStdout();
      warnings = ::testing::internal::GetCapturedStderr();
    });
    return work();
  }

  data::SampleSource classified(int64_t side = 4, int bits = 0) {
    data::ImageDepth depth(bits);
    return noting_warnings(
        [&] { return data::classified_images(root / "photos", data::find_classes(root / "photos"), side, depth); });
  }

  // It is read twice, as in two epochs.
  data::Sample pair_of(const std::string& image, const std::string& mask, int64_t side, int64_t classes = 2) {
    put("images/a.png", image);
    put("masks/a.png", mask);
    return noting_warnings([&] {
      data::ImageDepth depth(0);
      const data::SampleSource source = data::segmented_images(root, classes, side, depth);
      source.read(0, nullptr);
      return source.read(0, nullptr);
    });
  }

  const fs::path samples = fs::path(__FILE__).replace_filename("images");
  const TemporaryFolder folder;
  const fs::path root = folder.path();
  std::string warnings;
};

TEST_F(DataSets, LinkedFoldersCountOnceAndLoopsEnd) {
  for (const char* name : {"photos/cat/real/a.png", "photos/dog/b.png", "store/more/c.png", "store/other.png"})
    put(name);
  link("photos/cat/more", "../../store/more");
  link("photos/cat/more again", "../../store/more");
  link("photos/cat/alias", "real");
  link("photos/cat/up", "..");
  link("photos/cat/self", "self");
  link("photos/all", ".");
  link("photos/unmounted", "absent");
  link("store/more/back", "../../photos");
  link("store/more/up", "..");
  EXPECT_EQ(data::find_classes(root / "photos"), (std::vector<std::string>{"cat", "dog"}));
  EXPECT_EQ(classified().names, (std::vector<std::string>{root / "photos/cat/more/c.png",
                                                          root / "photos/cat/real/a.png", root / "photos/dog/b.png"}));
  EXPECT_TRUE(
      has_parts(warnings, {"photos/unmounted: No such", "cat/self: Too many", "cat/up: it links to a folder above"}));
}

TEST_F(DataSets, FoldersOfImagesMayShareTheirMasks) {
  for (const char* name : {"images/day/a.png", "store/a.png", "masks/day/a.png"}) put(name);
  link("images/night", "../store");
  link("masks/night", "day");
  data::ImageDepth depth(0);
  EXPECT_EQ(data::segmented_images(root, 2, 4, depth).names.size(), 2U);
}

TEST_F(DataSets, EachOrientationIsSetUpright) {
  if (!reads_exif()) GTEST_SKIP() << "NO LIBRARY for EXIF";
  // As Pillow's exif_transpose() gives them.
  const std::vector<std::vector<uint8_t>> upright{{1, 2, 3, 4, 5, 6}, {3, 2, 1, 6, 5, 4}, {6, 5, 4, 3, 2, 1},
                                                  {4, 5, 6, 1, 2, 3}, {1, 4, 2, 5, 3, 6}, {4, 1, 5, 2, 6, 3},
                                                  {6, 3, 5, 2, 4, 1}, {3, 6, 2, 5, 1, 4}};
  for (int orientation = 1; orientation <= 8; ++orientation) {
    const GreyPng png{3, 2, [](int y, int x) { return 3 * y + x + 1; }, 8, orientation};
    const data::Image stored = internal::read_levels(put("a.png", png.bytes()));
    const data::Image image = internal::set_upright(stored, internal::orientation_of(stored).value_or(0));
    EXPECT_EQ(image.bytes, upright[orientation - 1]) << orientation;
    EXPECT_EQ(image.width, orientation < 5 ? 3 : 2);
  }
}

TEST_F(DataSets, APhotoIsTurnedWhereThatFitsItsMask) {
  if (!reads_exif()) GTEST_SKIP() << "NO LIBRARY for EXIF";
  const auto left = [](int /*y*/, int x) { return x < 32 ? 255 : 0; };
  const auto top = [](int y, int /*x*/) { return y < 32 ? 255 : 0; };
  const auto expect_labels = [&](const GreyPng& photo, const GreyPng& mask, const std::vector<int64_t>& labels) {
    const data::Sample sample = pair_of(photo.bytes(), mask.bytes(), 2);
    EXPECT_EQ(sample.labels, labels);
    for (size_t pixel = 0; pixel < 4; ++pixel) EXPECT_EQ(sample.image.bytes[3 * pixel] > 127, labels[pixel] == 1);
    EXPECT_EQ(warnings, "");
  };
  const GreyPng photo{64, 32, left, 8, 6};
  expect_labels(photo, {32, 64, top}, {1, 1, 0, 0});
  expect_labels(photo, {32, 64, top, 8, 6}, {1, 1, 0, 0});
  expect_labels(photo, {64, 32, left, 8, 6}, {1, 1, 0, 0});
  expect_labels(photo, {64, 32, left}, {1, 0, 1, 0});
  expect_labels({64, 64, left, 8, 6}, {64, 64, top}, {1, 1, 0, 0});

  // The JPEG is 40 x 32, and is decoded at a smaller size.
  pair_of(turned_jpeg(sample_bytes("baseline.jpg"), 8), GreyPng{32, 40}.bytes(), 2);
  EXPECT_EQ(warnings, "");
}

TEST_F(DataSets, ACropOfATurnedPhotoIsThatOfTheUprightOne) {
  if (!reads_exif()) GTEST_SKIP() << "NO LIBRARY for EXIF";
  constexpr int64_t kSide = 80;  // too large for a reduced scale
  const data::Image stored = data::read_colours(samples / "scene.jpg");
  for (int seed = 0; seed < 32; ++seed) {
    const int orientation = 1 + seed % 8;
    const data::Image upright = internal::set_upright(stored, orientation);
    put("images/a.jpg", turned_jpeg(sample_bytes("scene.jpg"), orientation));
    const GreyPng mask{static_cast<int>(upright.width), static_cast<int>(upright.height),
                       [](int y, int x) { return y / 16 * 16 + x / 16; }};
    const data::Image levels = internal::read_levels(put("masks/a.png", mask.bytes()));
    data::ImageDepth depth;
    data::StepRandom random(0, seed);
    const data::Sample sample = data::segmented_images(root, 255, kSide, depth).read(0, &random);

    random = {0, seed};
    const data::Crop crop = data::random_crop(upright, random);
    const auto is_near = [](int a, int b) { return std::abs(a - b) <= 1; };
    EXPECT_TRUE(std::ranges::equal(sample.image.bytes, data::resize(upright, crop, kSide).bytes, is_near)) << seed;
    EXPECT_TRUE(std::ranges::equal(sample.labels, data::resize(levels, crop, kSide).bytes)) << seed;
  }
}

TEST_F(DataSets, AMaskOfAnotherShapeIsNamedOnce) {
  pair_of(GreyPng{64, 32}.bytes(), GreyPng{32, 64}.bytes(), 2);
  EXPECT_TRUE(has_parts(warnings, {"images/a.png is 64 x 32", "masks/a.png is 32 x 64"}));
  EXPECT_EQ(std::count(warnings.begin(), warnings.end(), '\n'), 1);
  pair_of(GreyPng{65, 33}.bytes(), GreyPng{16, 8}.bytes(), 2);
  EXPECT_EQ(warnings, "");
}

TEST_F(DataSets, AJpegMaskKeepsItsObject) {
  const data::Sample sample = pair_of(GreyPng{32, 32}.bytes(), sample_bytes("mask_disc.jpg"), 32);
  EXPECT_EQ(std::accumulate(sample.labels.begin(), sample.labels.end(), int64_t{0}), 193);
  EXPECT_TRUE(has_parts(warnings, {"masks/a.png is a JPEG"}));
  EXPECT_ERROR(pair_of(GreyPng{32, 32}.bytes(), sample_bytes("mask_disc.jpg"), 32, 3), "JPEG changes levels");
}

TEST_F(DataSets, AMaskOf16BitsKeepsItsLevels) {
  const auto labels_of = [&](std::array<int, 4> levels, int64_t classes) {
    const GreyPng mask{2, 2, [&](int y, int x) { return levels.at(2 * y + x); }, 16};
    return pair_of(GreyPng{2, 2}.bytes(), mask.bytes(), 2, classes).labels;
  };
  EXPECT_EQ(labels_of({0, 3, 255, 65535}, 4), (std::vector<int64_t>{0, 3, 255, 255}));
  EXPECT_EQ(labels_of({0, 1, 256, 65535}, 2), (std::vector<int64_t>{0, 1, 1, 1}));
  EXPECT_ERROR(labels_of({0, 1, 2, 257}, 4), "masks/a.png", "level 257");
}

TEST_F(DataSets, ScansOf12BitsKeepTheirLevelsOnOneScale) {
  put("images/a.png", GreyPng{32, 32, [](int y, int x) { return 4 * (32 * y + x); }, 16}.bytes());
  put("images/dark.png", GreyPng{32, 32, [](int y, int x) { return y + x; }, 16}.bytes());
  put("images/plain.png", GreyPng{32, 32, [](int /*y*/, int /*x*/) { return 120; }}.bytes());
  for (const std::string name : {"a", "dark", "plain"}) put("masks/" + name + ".png");
  const auto reds = [&](int bits) {
    data::ImageDepth depth(bits);
    return noting_warnings([&] {
      data::ImageLoader loader(data::segmented_images(root, 2, 32, depth), 3, 0);
      return loader.test_batch(0).images.narrow(1, 0, 1).to_vector<float>();
    });
  };
  const std::vector<float> values = reds(0);
  for (int pixel = 0; pixel < 1024; ++pixel) ASSERT_NEAR(values[pixel] / 255 * 4095, 4 * pixel, 0.01);
  EXPECT_NEAR(values[2047] / 255 * 4095, 62, 0.01);
  EXPECT_EQ(values[2048], 120);
  EXPECT_NEAR(reds(16)[1023] / 255 * 65535, 4092, 0.01);
  EXPECT_NEAR(reds(10)[1023] / 255 * 1023, 4092, 0.01);
  EXPECT_TRUE(has_parts(warnings, {"a.png has the level 4092", "give bits 12"}));
}

TEST_F(DataSets, TheDigestSeesPixelsClassesAndDepth) {
  for (const char* name : {"photos/cat/a.png", "photos/cat/b.png", "photos/dog/c.png"}) put(name);
  std::set<std::string> digests{classified().digest().contents, classified(4, 12).digest().contents};
  put("photos/cat/a.png");
  EXPECT_TRUE(digests.contains(classified().digest().contents));
  fs::rename(root / "photos/cat/b.png", root / "photos/dog/b.png");
  digests.insert(classified().digest().contents);
  put("photos/dog/c.png", GreyPng{4, 4, [](int /*y*/, int /*x*/) { return 2; }}.bytes());
  digests.insert(classified().digest().contents);
  EXPECT_EQ(digests.size(), 4U);
}

TEST_F(DataSets, ABadArgumentIsNamed) {
  for (const char* name : {"photos/cat/a.png", "photos/dog/b.png", "images/a.png", "masks/a.png"}) put(name);
  EXPECT_ERROR(classified(0), "side", "got 0");
  EXPECT_ERROR(classified(16385), "side", "got 16385");
  EXPECT_ERROR(classified(4, 7), "bits must be");
  EXPECT_ERROR(data::ImageLoader(classified(), 0), "batch_size", "got 0");
  EXPECT_ERROR(data::ImageLoader(classified(), 3, 0, {.batch_size = "--batch"}).training_batch(0), "--batch 3");

  data::ImageLoader loader(classified(), 2);
  EXPECT_ERROR(loader.training_batch(-1), "step", "got -1");
  EXPECT_ERROR(loader.test_batch(-1), "no sample -1");
  EXPECT_ERROR(loader.test_batch(3), "no sample 3 among 2");
  EXPECT_EQ(loader.training_batch(0).labels.sum().item<int64_t>(), 1);

  data::ImageDepth depth;
  for (const int64_t classes : {1, 256}) EXPECT_ERROR(data::segmented_images(root, classes, 4, depth), "classes must");
}

TEST(DataFiles, AWindowLiesWithinItsFile) {
  const TemporaryFolder folder;
  const std::string path = folder.write("text", R"(!"#$%&)");  // GPT-2's first six tokens
  data::TokenFile file(path);
  EXPECT_EQ(file.windows({4, 0}, 2, 256).to_vector<int64_t>(), (std::vector<int64_t>{4, 5, 0, 1}));
  EXPECT_ERROR(file.windows({5}, 2, 256), path, "ends before token");
  EXPECT_ERROR(file.windows({-1}, 2, 256), "token -1");
  EXPECT_ERROR(file.windows({0}, -2, 256), "got -2");
  EXPECT_ERROR(file.windows({0}, 2, 1), "token 1 of");
  EXPECT_ERROR(data::TokenFile(path, "words"), "no format \"words\"");
}

TEST(DataFiles, TheDigestIsCrc32AndSamplesWhatIsTooLarge) {
  const TemporaryFolder folder;
  EXPECT_EQ(
      data::digest_of("123", {folder.write("a", "456"), folder.write("b", ""), folder.write("c", "789")}).contents,
      "9 bytes with checksum cbf43926");

  constexpr size_t kBlock = 1 << 20;
  const auto edited_at = [&](size_t block, int64_t most_read) {
    const std::string path = folder.write("large", std::string(8 * kBlock, 'a').replace(block * kBlock, 1, "b"));
    fs::last_write_time(path, fs::file_time_type() + std::chrono::hours(block));
    return data::digest_of("", {path}, most_read);
  };
  EXPECT_NE(edited_at(1, 8 * kBlock).contents, edited_at(7, 8 * kBlock).contents);
  EXPECT_EQ(edited_at(1, 8 * kBlock).dates, "");
  EXPECT_NE(edited_at(1, 2 * kBlock).contents, edited_at(4, 2 * kBlock).contents);
  EXPECT_EQ(edited_at(1, 2 * kBlock).contents, edited_at(7, 2 * kBlock).contents);
  EXPECT_NE(edited_at(1, 2 * kBlock).dates, edited_at(7, 2 * kBlock).dates);
}

TEST(DataFiles, GzipIsUnpackedUpToItsLimit) {
  const TemporaryFolder folder;
  const std::string path = folder.write("text.gz", "");
  gzFile file = gzopen(path.c_str(), "wb");
  gzputs(file, "0123456789");
  gzclose(file);
  EXPECT_EQ(internal::ByteFile(path, 10).read(7, 5), "789");
  EXPECT_ERROR(internal::ByteFile(path, 9), "text.gz", "limit of 9 B", "gunzip");
}

}  // namespace
}  // namespace remat::testing
