#pragma once

#include <string>

#include "tune/conditions.h"
#include "tune/profile.h"

namespace cleave::tune {

std::string profile_table(const Conditions& conditions, const Profile& profile);
std::string profile_json(const Conditions& conditions, const Tuning& tuning, const Profile& profile);

}  // namespace cleave::tune
