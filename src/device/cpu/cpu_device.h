#pragma once

#include "device/cpu/kernels.h"
#include "device/device.h"

namespace cleave::cpu {

std::unique_ptr<Device> make_device(const Kernels& kernels, ThreadPool& pool, const Tuning& tuning);

}  // namespace cleave::cpu
