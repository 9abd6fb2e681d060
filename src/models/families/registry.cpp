#include <array>

#include "models/family.h"

namespace cleave {

extern const Family kGranite, kGraniteMoe, kLlama, kMistral, kMixtral, kOlmoe, kQwen2, kQwen3, kQwen3Moe;

std::span<const Family* const> families() {
  static constexpr std::array kFamilies{&kGranite, &kGraniteMoe, &kMixtral, &kMistral, &kLlama,
                                        &kOlmoe,   &kQwen2,      &kQwen3,   &kQwen3Moe};
  return kFamilies;
}

}  // namespace cleave
