#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace examples {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

double ramp(double at, double from, double to) { return std::clamp((at - from) / (to - from), 0.0, 1.0); }

// YaRN (Peng et al., 2023) goes from unstretched to stretched evenly over the pairs' numbers.
double yarn_stretch(const Rope& rope, double width, double pair) {
  const auto pair_with = [&](double turns) {
    return width / 2 * std::log(rope.trained_length / (turns * kTurn)) / std::log(rope.theta);
  };
  const double fast = pair_with(rope.fast_turns);
  const double slow = pair_with(rope.slow_turns);
  const double first = std::max(rope.whole_pairs ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.whole_pairs ? std::ceil(slow) : slow, width - 1);
  return ramp(pair, first, last == first ? last + 0.001 : last);
}

}  // namespace

std::vector<float> Rope::frequencies(int64_t head_width, int64_t length) const {
  const auto width = static_cast<double>(head_width);
  double base = theta;
  if (const double excess = static_cast<double>(length) / trained_length - 1; type == "dynamic" && excess > 0)
    base *= std::pow(1 + factor * excess, width / (width - 2));
  std::vector<float> all;
  for (int64_t pair = 0; pair < head_width / 2; ++pair) {
    const double frequency = std::pow(base, -2 * static_cast<double>(pair) / width);
    const double stretch = type == "linear"   ? 1
                           : type == "llama3" ? 1 - ramp(frequency * trained_length / kTurn, slow_turns, fast_turns)
                           : type == "yarn"   ? yarn_stretch(*this, width, static_cast<double>(pair))
                                              : 0;
    all.push_back(static_cast<float>(frequency * std::lerp(1.0, 1 / factor, stretch)));
  }
  return all;
}

}  // namespace examples
