#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/hub_files.h"
#include "checkpoint/partial_blob.h"

namespace cleave {

// One repository in the cache that huggingface_hub keeps: contents in blobs/HASH, links to them in
// snapshots/COMMIT, and the main branch's commit in refs/main. Failures are std::filesystem_error.
class HubCache {
 public:
  using Downloader = std::function<void(const std::string& name, PartialBlob& blob)>;

  HubCache(const std::filesystem::path& root, const std::string& repository);

  std::filesystem::path snapshot(const Revision& revision) const;

  // The files that the cache holds of the main branch, without their hashes.
  std::optional<Revision> main_revision() const;

  // What `add` would have to download.
  uint64_t missing_bytes(const Revision& revision, const std::vector<std::string>& names) const;

  // Puts these files in the revision's snapshot. Throws an Error at once if the disk is too small.
  void add(const Revision& revision, const std::vector<std::string>& names, const Downloader& download) const;

  // Call this last: until then the previous revision, which is complete, stays the one to use offline.
  void set_main(const Revision& revision) const;

 private:
  std::string main_commit() const;
  std::filesystem::path blob(const HubFile& file) const;
  std::filesystem::path partial_blob(const HubFile& file) const;
  void link(const Revision& revision, const std::string& name) const;

  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace cleave
