#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/flag.h"
#include "cluster/split_options.h"

namespace cleave {

// The flags of `serve` that split the model over workers.
class SplitFlags {
 public:
  std::vector<Flag> flags();
  SplitOptions options() const;

 private:
  SplitOptions options_;
  std::optional<int> attention_workers_;
  std::string micro_batches_ = "auto";
  std::string wire_format_ = "exact";
  std::string transport_ = "auto";
  std::optional<double> timeout_ = SplitTuning().timeout_seconds;
};

// --cluster-secret and --cluster-secret-file.
std::vector<Flag> secret_flags(std::string& secret);

}  // namespace cleave
