#include <fmt/format.h>

#include <algorithm>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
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
  bool runs_here;
};

#if defined(__x86_64__)
// Clang 16 has no name for it.
bool has_avx_vnni() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & bit_AVXVNNI) != 0;
}
#endif

// Fastest first.
std::vector<Backend> vector_backends() {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  return {{"avx512-bf16", cpu::avx512_bf16::kernels, avx512 && __builtin_cpu_supports("avx512bf16")},
          {"avx512", cpu::avx512::kernels, avx512},
          {"avx-vnni", cpu::avx_vnni::kernels, avx2 && has_avx_vnni()},
          {"avx2", cpu::avx2::kernels, avx2}};
#elif defined(__aarch64__)
  const bool dotprod = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  return {{"neon-i8mm", cpu::neon_i8mm::kernels, dotprod && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0},
          {"neon", cpu::neon::kernels, dotprod}};
#else
  return {};
#endif
}

std::vector<std::string> kernel_names(bool only_runnable) {
  std::vector<std::string> names;
  for (const Backend& backend : vector_backends()) {
    if (backend.runs_here || !only_runnable) names.push_back(backend.name);
  }
  names.emplace_back("ref");
  return names;
}

}  // namespace

std::vector<std::string> built_kernels() { return kernel_names(false); }
std::vector<std::string> available_kernels() { return kernel_names(true); }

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

CeilingLoops ceiling_loops(const std::string& kernels) {
  std::vector<Backend> backends = vector_backends();
  std::erase_if(backends, [](const Backend& backend) { return !backend.runs_here; });
  if (backends.empty()) fail("this CPU runs none of the vector kernels, which measure the ceilings");
  const auto found = std::ranges::find(backends, choose_kernels(kernels), &Backend::name);
  return (found == backends.end() ? backends.front() : *found).kernels().ceilings;
}

}  // namespace cleave
