#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

namespace cleave {

// Bytes that any thread may read at any offset. Files are read, not mapped: mapped pages would count as
// a second copy of the weights, and a file that shrinks would kill the process.
class ByteSource {
 public:
  virtual ~ByteSource() = default;

  virtual const std::string& name() const = 0;
  virtual uint64_t size() const = 0;

  // Fills `out` or throws an Error that names the source.
  virtual void read(uint64_t offset, std::span<std::byte> out) const = 0;

  std::string read_all() const;
};

std::shared_ptr<const ByteSource> open_file(const std::filesystem::path& path);
std::shared_ptr<const ByteSource> memory_source(std::string name, std::string bytes);

// One byte, without end.
std::shared_ptr<const ByteSource> constant_source(std::byte value);

}  // namespace cleave
