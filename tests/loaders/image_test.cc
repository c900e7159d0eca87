#include <fstream>

#include <remat/loaders.h>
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
  const data::Image mask = data::read_levels(kImages / "mask_palette.png");
  EXPECT_EQ(data::resize(mask, {}, 2).bytes, (std::vector<uint8_t>{0, 2, 0, 2}));
  EXPECT_EQ(data::resize(mask, {.mirrored = true}, 2).bytes, (std::vector<uint8_t>{2, 0, 2, 0}));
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
