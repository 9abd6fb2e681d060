#include "comm/ucx/neighbour.h"

#include <fcntl.h>
#include <sys/prctl.h>

#include <array>
#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "comm/crypto.h"

namespace cleave::comm {
namespace {

std::string lines_of(const char* path, std::string_view prefix = "") {
  std::ifstream file(path);
  std::string found;
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(prefix)) found += line;
  }
  return found;
}

std::string link_target(const std::string& path) {
  std::error_code missing;
  return std::filesystem::read_symlink(path, missing);
}

std::string pipe_name(const std::string& path, int descriptor) {
  return fmt::format("{}#{}", path, inode_of(descriptor));
}

}  // namespace

std::string neighbourhood() {
  std::string facts = lines_of("/proc/sys/kernel/random/boot_id") + lines_of("/proc/self/attr/current");
  for (const char* kind : {"ipc", "net", "pid", "user"})
    facts += link_target(fmt::format("/proc/self/ns/{}", kind));
  for (const char* field : {"Uid:", "Gid:", "CapPrm:", "CapEff:"})
    facts += lines_of("/proc/self/status", field);
  // Nobody can find this process's descriptors if it is not dumpable, or if /proc is another namespace's.
  const std::string pid = std::to_string(getpid());
  if (prctl(PR_GET_DUMPABLE) != 1 || link_target("/proc/self") != pid) facts += pid;
  return to_hex(as_text(keyed_digest("neighbourhood", facts)));
}

Lifeline::Lifeline() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot make a pipe: {}", system_reason());
  close(ends[0]);
  write_end_ = Descriptor(ends[1]);
  name_ = pipe_name(fmt::format("/proc/{}/fd/{}", getpid(), ends[1]), ends[1]);
}

Descriptor Lifeline::follow(const std::string& name) {
  const std::string path = name.substr(0, name.find('#'));
  if (!link_target(path).starts_with("pipe:")) return Descriptor();
  Descriptor read_end(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  // The number may have gone to another pipe since.
  if (pipe_name(path, read_end.get()) != name) return Descriptor();
  return read_end;
}

}  // namespace cleave::comm
