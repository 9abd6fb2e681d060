#include <array>

#include "base/error.h"
#include "base/numbers.h"
#include "quantize/gguf_blocks.h"
#include "quantize/group.h"

namespace cleave::quantize {
namespace {

// Where a group's extreme value may go. Clipping it a little, or missing the last level, often lands the
// other values nearer to theirs.
std::span<const float> extreme_positions(const QuantScheme& scheme) {
  static constexpr std::array kIq4{-127.F, -116.F, -138.F, -104.F, -150.F, 113.F, 103.F, 124.F, 136.F};
  static constexpr std::array kThree{-4.F, -4.8F, -4.4F, -3.6F, -3.2F, 3.F, 3.5F};
  static constexpr std::array kFour{-8.F, -8.6F, -7.4F, -6.9F};
  static constexpr std::array kFive{-16.F, -16.6F, -15.4F, -14.8F};
  static constexpr std::array kSix{-32.F, -32.5F, -31.6F, -31.2F, -30.8F, -30.2F, -29.7F, -29.1F, -28.F};
  if (scheme.codes == CodeKind::iq4) return kIq4;
  if (scheme.bits == 3) return kThree;
  if (scheme.bits == 4) return kFour;
  if (scheme.bits == 5) return kFive;
  return kSix;
}

template <class Grid>
Line search(const QuantScheme& scheme, const Group<Grid>& group) {
  if constexpr (std::is_same_v<Grid, WholeGrid>) {
    // With eight bits a search gains too little for its time.
    if (scheme.bits == 8) return {std::abs(group.extreme()) / 127};
    if (scheme.codes == CodeKind::offset) {
      static constexpr std::array kOverhangs{0.F, 0.4F, -0.4F};
      const bool only_lowers = scheme.factor != FactorKind::none;
      return group.search_line(kOverhangs, only_lowers ? 0 : std::numeric_limits<float>::infinity());
    }
  }
  return group.search_scale(extreme_positions(scheme));
}

uint16_t checked_f16(float value) {
  const uint16_t bits = to_f16(value);
  if (std::isinf(from_f16(bits))) fail("its values are too large for 16-bit scales");
  return bits;
}

// Away from zero, so that the widest factor still reaches when the unit is subnormal.
uint16_t unit_f16(float value) {
  const uint16_t bits = checked_f16(value);
  return std::abs(from_f16(bits)) < std::abs(value) ? checked_f16(from_f16(bits + 1)) : bits;
}

template <class Grid>
void fit_one_group(const QuantScheme& scheme, const Group<Grid>& group, QuantBlock& block) {
  const Line line = search(scheme, group);
  block.scale_bits = checked_f16(line.scale);
  block.offset_f16 = checked_f16(line.offset);
  group.write_codes({from_f16(block.scale_bits), from_f16(block.offset_f16)}, block.codes.data());
}

struct FactorRange {
  int low;
  int high;

  float widest() const { return static_cast<float>(low < 0 ? low : high); }

  // The factors on either side of wanted / unit.
  std::pair<int, int> around(float wanted, float unit) const {
    const float exact =
        unit == 0 ? 0 : std::clamp(wanted / unit, static_cast<float>(low), static_cast<float>(high));
    return {static_cast<int>(std::floor(exact)), static_cast<int>(std::ceil(exact))};
  }
};

FactorRange factor_range(DType dtype) {
  if (dtype == DType::Q2_K) return {0, 15};
  if (dtype == DType::Q6_K) return {-128, 127};
  return quant_scheme(dtype).codes == CodeKind::offset ? FactorRange{0, 63} : FactorRange{-32, 31};
}

// Each group's own best line sets the block's units; then each takes the nearby factors that suit it best.
template <class Grid>
void fit_groups(DType dtype, Grid grid, std::span<const float> values, QuantBlock& block) {
  const QuantScheme scheme = quant_scheme(dtype);
  const size_t size = scheme.group_values;
  const size_t groups = values.size() / size;
  std::array<Line, 16> lines;
  Line widest;
  for (size_t g = 0; g < groups; ++g) {
    lines[g] = search(scheme, Group(grid, values.subspan(g * size, size)));
    if (std::abs(lines[g].scale) > std::abs(widest.scale)) widest.scale = lines[g].scale;
    widest.offset = std::min(widest.offset, lines[g].offset);
  }
  const FactorRange range = factor_range(dtype);
  block.scale_bits = unit_f16(widest.scale / range.widest());
  block.offset_f16 = unit_f16(-widest.offset / range.widest());
  const Line unit{from_f16(block.scale_bits), -from_f16(block.offset_f16)};
  const auto line_of = [&](int factor, int offset_factor) {
    return Line{unit.scale * static_cast<float>(factor), unit.offset * static_cast<float>(offset_factor)};
  };

  for (size_t g = 0; g < groups; ++g) {
    const Group group(grid, values.subspan(g * size, size));
    const auto [first, last] = range.around(lines[g].scale, unit.scale);
    const auto [first_offset, last_offset] = range.around(lines[g].offset, unit.offset);
    Best<std::pair<int, int>> best;
    for (int factor = first; factor <= last; ++factor) {
      for (int offset = first_offset; offset <= last_offset; ++offset) {
        best.offer({factor, offset}, group.error(line_of(factor, offset)));
      }
    }
    const auto [factor, offset] = best.choice;
    block.factors[g] = static_cast<uint8_t>(factor);
    block.offset_factors[g] = static_cast<int8_t>(-offset);
    group.write_codes(line_of(factor, offset), &block.codes[g * size]);
  }
}

void fit_mxfp4(const Group<E2m1Grid>& group, QuantBlock& block) {
  constexpr uint32_t kExponentStep = 1 << 23;
  const auto exact = std::bit_cast<uint32_t>(std::abs(group.extreme()) / E2m1Grid::kLargest);
  const uint32_t below = std::max(exact / kExponentStep, 1U) * kExponentStep;
  Best<Line> best;
  for (const uint32_t bits : {below, below + kExponentStep}) {
    const Line line{std::bit_cast<float>(bits)};
    best.offer(line, group.error(line));
  }
  block.scale_bits = to_bf16(best.choice.scale);
  group.write_codes(best.choice, block.codes.data());
}

template <class Grid>
void fit_on(Grid grid, DType dtype, std::span<const float> values, QuantBlock& block) {
  if (quant_scheme(dtype).factor != FactorKind::none) return fit_groups(dtype, grid, values, block);
  fit_one_group(quant_scheme(dtype), Group(grid, values), block);
}

}  // namespace

void fit_block(DType dtype, std::span<const float> values, QuantBlock& block) {
  const QuantScheme scheme = quant_scheme(dtype);
  if (scheme.codes == CodeKind::e2m1) return fit_mxfp4({{}, values}, block);
  if (scheme.codes == CodeKind::iq4) return fit_on(Iq4Grid(), dtype, values, block);
  const int zero = scheme.codes == CodeKind::offset ? 0 : 1 << (scheme.bits - 1);
  // Files never hold -128, which has no opposite in a byte.
  const WholeGrid grid{static_cast<float>(std::max(-zero, -127)),
                       static_cast<float>((1 << scheme.bits) - 1 - zero), zero};
  fit_on(grid, dtype, values, block);
}

}  // namespace cleave::quantize
