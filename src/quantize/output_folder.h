#pragma once

#include <cstdint>
#include <filesystem>
#include <list>
#include <span>
#include <string>

#include "comm/descriptor.h"

namespace cleave::quantize {

// A folder that appears whole or not at all. Its files have no names until publish(), so the system frees
// them however the process ends. Where the file system cannot do that, as NFS cannot, they wait in a hidden
// folder beside it, which the next run clears.
class OutputFolder {
 public:
  class File {
   public:
    // From any thread.
    void write(uint64_t offset, std::span<const std::byte> bytes) const;

   private:
    friend class OutputFolder;

    std::string name_;
    std::filesystem::path path_;  // once published
    comm::Descriptor descriptor_;
    bool is_named_ = false;
  };

  // Throws unless `path` is free, or an empty folder that can be replaced, and can be written.
  explicit OutputFolder(const std::filesystem::path& path);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  const std::filesystem::path& path() const { return path_; }

  const File& create(const std::string& name);
  void add(const std::string& name, const std::string& contents);

  // Throws unless the disk has room for so many more.
  void expect_bytes(uint64_t bytes) const;

  // Never replaces a file, not even one that has appeared meanwhile. An empty folder's mode and group are
  // kept.
  void publish();

 private:
  // Where `name` waits. The first call takes the hidden folder, which is private, and clears it.
  std::filesystem::path staged(const std::string& name);

  std::filesystem::path path_;
  std::filesystem::path base_;  // the nearest folder above it that existed
  std::filesystem::path staging_;
  bool made_parents_ = false;
  comm::Descriptor lock_;
  std::list<File> files_;
};

}  // namespace cleave::quantize
