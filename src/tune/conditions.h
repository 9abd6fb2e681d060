#pragma once

#include <array>
#include <string>
#include <string_view>

#include "cluster/model_parts.h"

namespace cleave::tune {

inline constexpr std::array<std::string_view, 7> kConditionNames{"model",   "weights", "cache", "cpu",
                                                                 "kernels", "threads", "cleave"};

// What a measurement holds for: a value for each of kConditionNames.
using Conditions = std::array<std::string, kConditionNames.size()>;

// `kernels` names an instruction set, not "auto".
Conditions conditions_here(const ModelParts& parts, const std::string& kernels, int threads);

// "model llama 0123abcd, weights Q8_0, ..."
std::string describe(const Conditions& conditions);

// "threads 4 (here 2)"; empty if they are the same.
std::string describe_differences(const Conditions& other, const Conditions& here);

}  // namespace cleave::tune
