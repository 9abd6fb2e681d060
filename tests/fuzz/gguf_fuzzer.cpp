#include "fuzz/checkpoint_fuzzing.h"

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  static const std::string valid = cleave::smallest_gguf().add({{"rope_freqs.weight", {2}}}).bytes();
  return cleave::mutate_from(valid, data, size, max_size, seed);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  cleave::load_or_refuse([&] { return cleave::parse_gguf({data, data + size}); });
  return 0;
}
