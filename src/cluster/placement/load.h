#pragma once

#include "cluster/placement/holdings.h"
#include "cluster/placement/transit.h"

// The part of placement that goes by load.
namespace cleave::placement {

// Drops the copies above the floor whose experts have cooled, or that no longer help.
void drop_idle_replicas(Holdings& holdings, Transit& transit);

// Moves, swaps and replicates experts where a host has clearly more than its share of the work.
void balance_load(Holdings& holdings, Transit transit);

}  // namespace cleave::placement
