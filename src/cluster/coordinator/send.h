#pragma once

#include <functional>

#include "cluster/protocol.h"

namespace cleave {

// How the coordinator's parts reach a worker.
using Send = std::function<void(WorkerId, const ToWorker&)>;

}  // namespace cleave
