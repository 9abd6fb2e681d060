#include "fuzz/checkpoint_fuzzing.h"

// An input is config.json, a newline, and model.safetensors.

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  static const std::vector<std::string> valid = [] {
    std::vector<std::string> inputs{std::string(cleave::kSmallestConfig) + '\n' +
                                    cleave::safetensors_file(cleave::smallest_tensors())};
    for (const auto& [method, model] : cleave::smallest_quantized())
      inputs.push_back(model.config() + '\n' + model.file());
    return inputs;
  }();
  return cleave::mutate_from(valid[seed / 16 % valid.size()], data, size, max_size, seed);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string input(data, data + size);
  const size_t newline = input.find('\n');
  cleave::load_or_refuse(
      [&] { return cleave::open_in_memory(input.substr(0, newline), input.substr(newline + 1)); });
  return 0;
}
