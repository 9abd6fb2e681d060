#pragma once

#include <memory>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "device/device.h"
#include "plan/model_spec.h"

namespace cleave {

struct Norm {
  std::vector<float> weight;
  float epsilon = 0;

  // Rows wider than the weight are normalised in parts, such as heads.
  void apply(Device& device, Rows in, Rows out) const {
    const auto width = static_cast<int>(weight.size());
    device.rms_norm(in.split(width), weight, epsilon, out.split(width));
  }
};

// Hands blocks their weights. Matrices are filled in all together, by finish().
class WeightLoader {
 public:
  WeightLoader(const Checkpoint& checkpoint, Device& device) : checkpoint_(checkpoint), device_(device) {}

  Norm norm(const NormSpec& spec) const {
    return {checkpoint_.find(spec.weight).read_floats(), spec.epsilon};
  }

  Linear linear(const LinearSpec& spec) {
    Linear linear{device_.declare(checkpoint_.find(spec.weight)), {}};
    if (spec.bias) linear.bias = checkpoint_.find(*spec.bias).read_floats();
    declared_.push_back(linear.matrix.get());
    return linear;
  }

  Expert expert(const ExpertSpec& spec) { return {linear(spec.gate), linear(spec.up), linear(spec.down)}; }

  void finish() {
    device_.load(declared_);
    declared_.clear();
  }

 private:
  const Checkpoint& checkpoint_;
  Device& device_;
  std::vector<Matrix*> declared_;
};

}  // namespace cleave
