#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "checkpoint/hub_files.h"

struct evp_md_ctx_st;

namespace cleave {

// A file that is open for reading and writing, made if it is absent.
class WritableFile {
 public:
  explicit WritableFile(std::filesystem::path path);
  WritableFile(const WritableFile&) = delete;
  WritableFile& operator=(const WritableFile&) = delete;
  ~WritableFile();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }

  void append(std::string_view bytes) const;

  // Once its bytes are on the disk, so that a crash cannot leave a short file under the new name.
  void rename_to(const std::filesystem::path& target) const;

  [[noreturn]] void fail_with_errno() const;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

// A download on the disk, which may have begun in an earlier run. It is hashed as it grows.
class PartialBlob {
 public:
  PartialBlob(const std::filesystem::path& path, HubFile expected);

  uint64_t size() const { return size_; }
  uint64_t missing() const { return expected_.size - size_; }
  bool matches_hash() const;

  void append(std::string_view bytes);
  void clear();
  void rename_to(const std::filesystem::path& target) const { file_.rename_to(target); }

 private:
  void start_hash();

  WritableFile file_;
  HubFile expected_;
  std::shared_ptr<evp_md_ctx_st> hash_;
  uint64_t size_ = 0;
};

}  // namespace cleave
