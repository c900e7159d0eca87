#include <cmath>
#include <fstream>
#include <numeric>

#include <remat/loaders.h>
#include <remat/loaders/image_internals.h>
#include "support/device_test.h"

namespace remat::testing {
namespace {

const std::filesystem::path kImages = std::filesystem::path(__FILE__).replace_filename("images");

std::string bytes_of(const std::string& name) {
  std::ifstream in(kImages / name, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

bool can_decode(const std::string& name) {
  return error_of([&] { data::read_colours(kImages / name); }).find("built without") == std::string::npos;
}

TEST(Images, EveryCommonKindGivesItsColour) {
  for (const std::string name : {"baseline.jpg", "progressive.jpg", "grey.jpg", "cmyk.jpg", "alpha.png", "palette.png",
                                 "grey_alpha.png", "grey_16_bits.png"}) {
    if (!can_decode(name)) GTEST_SKIP() << "NO LIBRARY for " << name;
    const data::Image image = data::resize(data::read_colours(kImages / name, 8), {0.1, 0.2, 0.9, 0.5, true}, 7);
    ASSERT_EQ(image.bytes.size(), 7U * 7 * 3) << name;
    const std::array colour = name.starts_with("grey") ? std::array{120, 120, 120} : std::array{200, 120, 40};
    for (size_t i = 0; i < image.bytes.size(); ++i) ASSERT_NEAR(image.bytes[i], colour[i % 3], 3) << name;
  }
}

TEST(Images, AMaskKeepsItsPaletteIndicesAndMirrors) {
  if (!can_decode("mask_palette.png")) GTEST_SKIP() << "NO LIBRARY for PNG";
  const data::Image mask = internal::read_levels(kImages / "mask_palette.png");
  EXPECT_EQ(data::resize(mask, {}, 2).bytes, (std::vector<uint8_t>{0, 2, 0, 2}));
  EXPECT_EQ(data::resize(mask, {.mirrored = true}, 2).bytes, (std::vector<uint8_t>{2, 0, 2, 0}));
}

// The weight of each source position in one position of the result: a triangle, at least two pixels wide.
std::vector<double> triangle(int64_t size, double begin, double share, int64_t side, int64_t position) {
  const double scale = share * static_cast<double>(size) / static_cast<double>(side);
  const double centre = begin * static_cast<double>(size) + (static_cast<double>(position) + 0.5) * scale;
  std::vector<double> weights;
  for (int64_t at = 0; at < size; ++at)
    weights.push_back(std::max(1 - std::abs(static_cast<double>(at) + 0.5 - centre) / std::max(scale, 1.0), 0.0));
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= total;
  return weights;
}

TEST(Images, ResizingWeighsPixelsByATriangle) {
  for (int64_t seed = 0; seed < 60; ++seed) {
    data::StepRandom random(1, seed);
    data::Image image{1 + random.below(20), 1 + random.below(40), 2 + random.below(3)};
    for (int64_t i = 0; i < image.height * image.width * image.channels; ++i) {
      image.bytes.push_back(random.below(256));
      image.words.push_back(257 * image.bytes.back());
    }
    const data::Crop crop = data::random_crop(image, random);
    const int64_t side = 1 + random.below(11);
    const data::Image result = data::resize(image, crop, side);
    for (int64_t i = 0; i < side * side * image.channels; ++i) {
      const int64_t x = i / image.channels % side;
      const auto rows = triangle(image.height, crop.top, crop.height, side, i / image.channels / side);
      const auto columns = triangle(image.width, crop.left, crop.width, side, crop.mirrored ? side - 1 - x : x);
      double exact = 0;
      for (int64_t at = 0; at < image.height * image.width; ++at)
        exact +=
            rows[at / image.width] * columns[at % image.width] * image.bytes[at * image.channels + i % image.channels];
      ASSERT_NEAR(result.bytes.at(i), exact, 0.501) << seed;
      ASSERT_NEAR(result.words.at(i), 257 * exact, 0.55) << seed;
    }
  }
}

data::ImagePart read_crop(const std::filesystem::path& path, const data::Crop& crop, int64_t side) {
  return data::read_colours(
      path, [&](const data::Image& /*sides*/) { return crop; }, side);
}

// The mean and the largest.
std::pair<double, int> differences(const data::Image& a, const data::Image& b) {
  std::vector<int> gaps(a.bytes.size());
  std::ranges::transform(a.bytes, b.bytes, gaps.begin(), [](int x, int y) { return std::abs(x - y); });
  return {std::accumulate(gaps.begin(), gaps.end(), 0.0) / static_cast<double>(gaps.size()), std::ranges::max(gaps)};
}

TEST(Images, DecodingOnlyACropGivesItsPixels) {
  if (!can_decode("scene.jpg")) GTEST_SKIP() << "NO LIBRARY for JPEG";
  for (const std::string name : {"scene.jpg", "scene_progressive.jpg"}) {
    const data::Image whole = data::read_colours(kImages / name);
    constexpr int64_t kCrops = 40;
    double mean_gap = 0;
    for (int64_t seed = 0; seed < kCrops; ++seed) {
      data::StepRandom random(0, seed);
      const data::Crop crop = data::random_crop(whole, random);
      // Too large for a reduced scale.
      const data::ImagePart part = read_crop(kImages / name, crop, 80);
      EXPECT_LE(differences(data::resize(part.image, part.crop, 80), data::resize(whole, crop, 80)).second, 1)
          << name << seed;
      const data::ImagePart reduced = read_crop(kImages / name, crop, 16);
      EXPECT_LT(reduced.image.bytes.size(), whole.bytes.size() / 3) << name << seed;
      mean_gap +=
          differences(data::resize(reduced.image, reduced.crop, 16), data::resize(whole, crop, 16)).first / kCrops;
    }
    // A reduced scale blurs a little. A crop that is off by a part of a reduced pixel gives over 6.
    EXPECT_LT(mean_gap, 3) << name;
    EXPECT_LT(read_crop(kImages / name, {0.4, 0.4, 0.2, 0.2}, 80).image.bytes.size(), whole.bytes.size() / 8);
  }
}

TEST(Images, ACutOffJpegIsRefusedForACropAboveTheCut) {
  if (!can_decode("scene.jpg")) GTEST_SKIP() << "NO LIBRARY for JPEG";
  const TemporaryFolder folder;
  const std::string bytes = bytes_of("scene.jpg");
  const data::Crop top{0, 0, 0.2, 0.2};
  EXPECT_ERROR(read_crop(folder.write("cut.jpg", bytes.substr(0, bytes.size() * 3 / 4)), top, 8), "Premature end");
  // Cameras append previews and films.
  EXPECT_EQ(read_crop(folder.write("longer.jpg", bytes + "film"), top, 8).image.bytes,
            read_crop(kImages / "scene.jpg", top, 8).image.bytes);
}

TEST(Images, ACropMustLieWithinItsImage) {
  const data::Image image{2, 2, 3, std::vector<uint8_t>(12)};
  for (const data::Crop crop : {data::Crop{-0.1, 0, 0.5, 0.5}, {0, 0.6, 0.5, 0.5}, {0, 0, 0, 1}, {0, 0, 1, NAN}})
    EXPECT_ERROR(data::resize(image, crop, 2), "a crop must lie within its image");
}

TEST(Images, ACutOffOrHugeFileIsRefused) {
  const TemporaryFolder folder;
  for (const std::string name : {"baseline.jpg", "progressive.jpg", "alpha.png"}) {
    const std::string bytes = bytes_of(name);
    for (size_t length = 0; length + 30 < bytes.size(); length += 7) {
      EXPECT_NE(error_of([&] { data::read_colours(folder.write(name, bytes.substr(0, length))); }), "no error")
          << name << length;
    }
  }
  if (!can_decode("baseline.jpg")) GTEST_SKIP() << "NO LIBRARY for JPEG";
  std::string huge = bytes_of("baseline.jpg");
  huge.replace(huge.find("\xFF\xC0") + 5, 4, "\xEA\x60\xEA\x60");
  EXPECT_ERROR(data::read_colours(folder.write("huge.jpg", huge)), "60000 x 60000", "limit");
}

}  // namespace
}  // namespace remat::testing
