#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "tune/record.h"

// Where tunings are kept. A `setting` is that of --tuning: "auto" for the user's cache folder, "off", or a
// file.
namespace cleave::tune {

// Nothing if it is "off", or if the user has no cache folder. The file need not exist.
std::optional<std::filesystem::path> record_path(const std::string& setting, const Conditions& conditions);

// For a measurement, which must not quietly be of something else: throws as read_record does. Only the cache
// folder may lack the file.
Record find_record(const std::string& setting, const Conditions& conditions);

// For serving. Logs what it applies. A file for other conditions, and a bad one that the user did not name,
// give a warning and the defaults.
Tuning find_tuning(const std::string& setting, const ModelParts& parts, const std::string& kernels,
                   int threads);

// The knobs that are not at their defaults, as "tile_tokens=4, task_kib=512", or else "the defaults".
std::string describe(const Tuning& tuning);

}  // namespace cleave::tune
