#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tune/conditions.h"
#include "tune/profile.h"
#include "tune/search.h"

namespace cleave::tune {

std::string profile_table(const Conditions& conditions, const Tuning& tuning, const Profile& profile);
std::string profile_json(const Conditions& conditions, const Tuning& tuning, const Profile& profile);

std::string outcome_table(const Conditions& conditions, const Outcome& outcome);
std::string outcome_json(const Conditions& conditions, const Outcome& outcome);

// A search or an ablation.
struct Campaign {
  Record record;
  std::vector<std::string> workloads;
  std::vector<Trial> trials;
  bool finished = false;
  std::optional<std::filesystem::path> file;  // where the record was saved
};

std::string search_table(const Campaign& campaign);
std::string ablation_table(const Campaign& campaign);
std::string campaign_json(const Campaign& campaign);

}  // namespace cleave::tune
