#pragma once

#include "cluster/model_parts.h"
#include "worker/random_model.h"

namespace cleave::harness {

inline ModelParts random_parts(const Precision& precision = {}) {
  return {random_model(), std::make_shared<RandomCheckpoint>(), precision};
}

}  // namespace cleave::harness
