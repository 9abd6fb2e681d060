#pragma once

#include "device/device.h"

namespace cleave {

// Products a second of a fixed size, part reading and part arithmetic, as an expert's are. Only ratios
// between machines mean anything.
double probe_speed(Device& device);

}  // namespace cleave
