#include "cluster/placement.h"

#include <algorithm>

#include "cluster/placement/load.h"
#include "cluster/placement/memory.h"

namespace cleave {

std::optional<Placement> place_experts(const std::vector<ExpertDemand>& experts,
                                       const std::vector<ExpertHost>& hosts, int replicas) {
  using namespace placement;
  if (experts.empty()) return Placement(hosts.size());
  if (hosts.empty()) return std::nullopt;
  const int floor = std::clamp(replicas, 1, static_cast<int>(hosts.size()));

  Holdings holdings(experts, hosts, floor);
  for (int host = 0; host < holdings.hosts(); ++host) {
    for (const int expert : hosts[host].experts) holdings.add(expert, host);
  }
  shed_excess(holdings);
  const Repair repair = add_missing(holdings, /*tightly=*/false);
  if (!repair.fits) {
    // There may be room enough, in gaps that are each too small.
    holdings = Holdings(experts, hosts, floor);
    if (!add_missing(holdings, /*tightly=*/true).fits) return std::nullopt;
    return holdings.placement();
  }

  Transit transit(holdings, /*only_new=*/repair.added);
  holdings.spread_all();
  if (!repair.added) drop_idle_replicas(holdings, transit);
  even_out_bytes(holdings, transit);
  balance_load(holdings, std::move(transit));
  return holdings.placement();
}

}  // namespace cleave
