#pragma once

#include <string>

#include "cluster/topology.h"

namespace cleave {

// The workers' figures in Prometheus's text format. A worker that has left has no series.
std::string render_cluster_metrics(const Topology& topology);

}  // namespace cleave
