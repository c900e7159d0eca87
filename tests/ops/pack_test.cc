#include <remat/ops/copy/pack.h>

#include "support/device_test.h"

namespace remat::testing {
namespace {

using Packing = DeviceTest;
ON_BOTH_DEVICES(Packing);

// More tensors than one launch takes, of all small sizes and alignments, and some of several chunks.
TEST_P(Packing, KeepsEveryByteAndFillsTheRestWithZeros) {
  Tensors sources;
  Tensors targets;
  std::vector<size_t> sizes;
  for (int64_t i = 0; i < 150; ++i) {
    const int64_t count = i % 10 == 9 ? 1000 * i + 3 : i % 37;
    sources.push_back((randint(255, count + 20) + 1).to(kUInt8).to(remat).narrow(0, i % 17, count));
    targets.push_back(zeros(count + 20, {kUInt8, remat}).narrow(0, i % 19, count));
    sizes.push_back(static_cast<size_t>(count));
  }
  sources[19] = Tensor();
  const std::vector<size_t> offsets = internal::offsets_in_pack(sizes);
  const Tensor packed = internal::pack(sources, offsets, kUInt8);
  internal::unpack(packed, offsets, targets);

  std::vector<uint8_t> expected(offsets.back());
  sources[19] = zeros(targets[19].sizes(), {.dtype = kUInt8});
  for (size_t i = 0; i < sources.size(); ++i) {
    EXPECT_EQ(offsets[i] % 16, 0U);
    std::ranges::copy(sources[i].to_vector<uint8_t>(), expected.data() + offsets[i]);
  }
  EXPECT_TRUE(packed.to_vector<uint8_t>() == expected);
  EXPECT_EQ(bits(targets), bits(sources));
}

}  // namespace
}  // namespace remat::testing
