#pragma once

#include <string>

#include "cluster/planner/planner.h"

namespace cleave::planner {

struct Report {
  std::string name;  // of the model, as `cleave serve` would take it
  ModelShape model;
  Hardware hardware;
  bool measured = false;
  Question question;
  Plan plan;
};

std::string as_table(const Report& report);
std::string as_json(const Report& report);

}  // namespace cleave::planner
