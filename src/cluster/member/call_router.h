#pragma once

#include <map>
#include <span>
#include <vector>

#include "cluster/model_parts.h"
#include "device/device.h"

namespace cleave {

// Chooses which replica of its expert each call goes to.
class CallRouter {
 public:
  explicit CallRouter(const ModelParts& parts) : parts_(parts), holders_(parts.experts().size()) {}

  void set_routes(const Routes& routes);

  // Its hosts are numbered in the order of the routes.
  const std::vector<WorkerId>& hosts() const { return workers_; }

  // Gives each call a host that is `reachable`. False if some expert has none.
  bool route(int layer, std::span<const ExpertCall> calls, const std::vector<bool>& reachable,
             std::vector<int>& hosts);

 private:
  struct Share {
    int host;
    int calls;
  };

  void share_out(ExpertId expert, int calls, double fair_time, const std::vector<bool>& reachable,
                 std::vector<Share>& shares);

  const ModelParts& parts_;
  std::vector<WorkerId> workers_;
  std::vector<double> speeds_;
  std::vector<std::vector<int>> holders_;  // of each expert

  // Calls divided by speed: in the batch in hand, and lately.
  std::vector<double> time_, recent_time_;

  std::vector<int> counts_, order_;
  std::vector<std::vector<Share>> shares_;
};

}  // namespace cleave
