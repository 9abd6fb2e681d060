#pragma once

#include <string>

#include "quantize/export_plan.h"

namespace cleave::quantize {

// config.json: the original's, with the `quantization_config` that describes the plan.
std::string export_config(const Json& original, const ExportPlan& plan, DType dtype);

}  // namespace cleave::quantize
