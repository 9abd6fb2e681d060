#pragma once

#include <span>
#include <vector>

#include "cluster/placement.h"

namespace cleave::placement {

// Every copy of every expert, and the bytes and work that they bring each host. Work is calls times bytes.
class Holdings {
 public:
  struct Copy {
    int host = 0;
    double work = 0;
  };

  // What one host has, of one layer or of all.
  struct Tally {
    double work = 0;
    uint64_t bytes = 0;
  };

  struct Layer {
    std::vector<int> experts;
    uint64_t bytes = 0;  // of one copy of each
    double calls = 0;
    double work = 0;
    uint64_t surplus_bytes = 0;  // of the copies above the floor
    std::vector<int> replicated;
    std::vector<std::vector<int>> held;  // by host
    std::vector<Tally> tallies;          // by host
  };

  // Starts with no copies at all.
  Holdings(std::span<const ExpertDemand> experts, std::span<const ExpertHost> hosts, int floor);

  int experts() const { return static_cast<int>(experts_.size()); }
  int hosts() const { return static_cast<int>(hosts_.size()); }
  int floor() const { return floor_; }
  const ExpertHost& host(int index) const { return hosts_[index]; }

  uint64_t bytes(int expert) const { return experts_[expert].bytes; }
  double calls(int expert) const { return experts_[expert].load; }
  double work(int expert) const { return calls(expert) * static_cast<double>(bytes(expert)); }
  int layer_of(int expert) const { return layer_of_[expert]; }  // an index of layers()
  int copies(int expert) const { return static_cast<int>(copies_[expert].size()); }
  const Copy* find(int expert, int host) const;

  const std::vector<Layer>& layers() const { return layers_; }
  const std::vector<Tally>& totals() const { return totals_; }

  // Of the host's experts that have copies above the floor, any of which could go.
  uint64_t spare_bytes(int host) const { return spare_bytes_[host]; }

  void add(int expert, int host);
  void remove(int expert, int host);
  void move(int expert, int from, int to);

  // Divides the work of the layer's replicated experts as routing does: to the hosts with the least to do.
  void spread(int layer);
  void spread_all();

  Placement placement() const;

 private:
  void assign(int expert, Copy& copy, double work);
  void count_spares(int expert, int sign);
  double level_out(int expert);

  std::span<const ExpertDemand> experts_;
  std::span<const ExpertHost> hosts_;
  int floor_;
  std::vector<int> layer_of_;
  std::vector<std::vector<Copy>> copies_;
  std::vector<Layer> layers_;
  std::vector<Tally> totals_;
  std::vector<uint64_t> spare_bytes_;
};

}  // namespace cleave::placement
