#pragma once

#include "device/device.h"

namespace cleave::ref {

// Each operation stated as plainly as possible, in double precision: the oracle for every other back end.
std::unique_ptr<Device> make_device(ThreadPool& pool);

}  // namespace cleave::ref
