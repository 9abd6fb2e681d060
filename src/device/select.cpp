#include <fmt/format.h>

#include <algorithm>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "base/error.h"
#include "device/cpu/cpu_device.h"
#include "device/device.h"
#include "device/ref/ref_device.h"

namespace cleave {
namespace {

struct Backend {
  std::string name;
  cpu::Kernels (*kernels)();
};

#if defined(__x86_64__)
// Clang 16 has no name for it.
bool has_avx_vnni() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & bit_AVXVNNI) != 0;
}
#endif

std::vector<Backend> vector_backends() {
  std::vector<Backend> found;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  if (avx512 && __builtin_cpu_supports("avx512bf16"))
    found.push_back({"avx512-bf16", cpu::avx512_bf16::kernels});
  if (avx512) found.push_back({"avx512", cpu::avx512::kernels});
  if (avx2 && has_avx_vnni()) found.push_back({"avx-vnni", cpu::avx_vnni::kernels});
  if (avx2) found.push_back({"avx2", cpu::avx2::kernels});
#endif
  return found;
}

}  // namespace

std::vector<std::string> available_kernels() {
  std::vector<std::string> names;
  for (const Backend& backend : vector_backends()) names.push_back(backend.name);
  names.emplace_back("ref");
  return names;
}

std::string choose_kernels(const std::string& wanted) {
  const std::vector<std::string> names = available_kernels();
  if (wanted == "auto") return names.front();
  if (std::ranges::find(names, wanted) != names.end()) return wanted;
  fail("kernels \"{}\" cannot run on this CPU, which has: {}", wanted, fmt::join(names, ", "));
}

std::unique_ptr<Device> make_device(const std::string& kernels, ThreadPool& pool, const Tuning& tuning) {
  const std::string chosen = choose_kernels(kernels);
  for (const Backend& backend : vector_backends()) {
    if (backend.name == chosen) return cpu::make_device(backend.kernels(), pool, tuning);
  }
  return ref::make_device(pool);
}

}  // namespace cleave
