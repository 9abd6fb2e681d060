#include "quantize/output_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "base/format_size.h"
#include "base/log.h"

namespace cleave::quantize {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kFileMode = 0666;

[[noreturn]] void fail_to_write(const fs::path& path) {
  const std::string cause = std::generic_category().message(errno);
  fail("cannot write {}: {}", path.string(), cause);
}

fs::path resolved(const fs::path& path) {
  const fs::path whole = fs::weakly_canonical(fs::absolute(path));
  return whole.has_filename() ? whole : whole.parent_path();
}

fs::path nearest_existing(fs::path path) {
  while (!fs::exists(fs::symlink_status(path))) path = path.parent_path();
  return path;
}

struct statx status_of(const fs::path& path) {
  struct statx status {};
  if (statx(AT_FDCWD, path.c_str(), 0, STATX_BASIC_STATS, &status) != 0) fail_to_write(path);
  return status;
}

// The attribute shows a bind mount from the same device, and the device a subvolume.
bool is_mount_root(const fs::path& path) {
  const struct statx own = status_of(path);
  const struct statx parent = status_of(path.parent_path());
  return (own.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0 || own.stx_dev_major != parent.stx_dev_major ||
         own.stx_dev_minor != parent.stx_dev_minor;
}

void check_writable(const fs::path& folder, const fs::path& output) {
  if (faccessat(AT_FDCWD, (folder / "").c_str(), W_OK | X_OK, AT_EACCESS) == 0) return;
  const std::string cause = std::generic_category().message(errno);
  fail("cannot write {}: {} must be a writable folder: {}", output.string(), folder.string(), cause);
}

// So that replacing a folder lets nobody in who was kept out.
void copy_access(const fs::path& from, const fs::path& to) {
  const struct statx status = status_of(from);
  mode_t mode = status.stx_mode & ~S_IFMT;
  // Only root may give a folder away.
  const uid_t owner = geteuid() == 0 ? status.stx_uid : geteuid();
  if (chown(to.c_str(), owner, status.stx_gid) != 0 && status_of(to).stx_gid != status.stx_gid) {
    log::warning("{} cannot keep its group, so it gives its new one no access", from.string());
    mode &= ~(S_IRWXG | S_ISGID);
  }
  // Some file systems have one mode for everything, and refuse to set it.
  if ((status_of(to).stx_mode & ~S_IFMT) != mode && chmod(to.c_str(), mode) != 0) fail_to_write(from);
}

void sync_folder(const fs::path& path) {
  const comm::Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some file systems have nothing to flush for a folder, and say so.
  if (!folder || (fsync(folder.get()) != 0 && errno != EINVAL)) fail_to_write(path);
}

}  // namespace

void OutputFolder::File::write(uint64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_write(path_);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

OutputFolder::OutputFolder(const fs::path& path)
    : path_(resolved(path)),
      base_(nearest_existing(path_.parent_path())),
      staging_(path_.parent_path() / ("." + path_.filename().string() + ".cleave-partial")) {
  if (fs::exists(fs::symlink_status(path_))) {
    if (!fs::is_directory(path_) || !fs::is_empty(path_)) {
      fail("{} exists already; name a new or empty folder", path_.string());
    }
    if (is_mount_root(path_) || fs::equivalent(path_, ".")) {
      fail("{} is a mount point or the working folder, so it cannot be replaced; name a new folder inside it",
           path_.string());
    }
    check_writable(path_, path_);
  }
  check_writable(base_, path_);
}

OutputFolder::~OutputFolder() {
  // NFS cannot remove a folder while a file in it is open.
  files_.clear();
  std::error_code ignored;
  if (lock_) {
    fs::remove_all(staging_ / "files", ignored);
    fs::remove(staging_ / "lock", ignored);
    lock_ = comm::Descriptor();
    fs::remove(staging_, ignored);
  }
  // Those that hold the output, or anything else, stay.
  for (fs::path folder = path_.parent_path(); made_parents_ && folder != base_;
       folder = folder.parent_path()) {
    rmdir(folder.c_str());
  }
}

const OutputFolder::File& OutputFolder::create(const std::string& name) {
  File& file = files_.emplace_back();
  file.name_ = name;
  file.path_ = path_ / name;
  int descriptor = open(base_.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kFileMode);
  if (descriptor < 0 && errno == EOPNOTSUPP) {
    file.is_named_ = true;
    descriptor = open(staged(name).c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kFileMode);
  }
  if (descriptor < 0) fail_to_write(file.path_);
  file.descriptor_ = comm::Descriptor(descriptor);
  return file;
}

void OutputFolder::add(const std::string& name, const std::string& contents) {
  create(name).write(0, std::as_bytes(std::span(contents)));
}

void OutputFolder::expect_bytes(uint64_t bytes) const {
  const uint64_t free = fs::space(base_).available;
  if (bytes > free) {
    fail("cannot write {}: it needs {}, and the disk has {} free", path_.string(), format_size(bytes),
         format_size(free));
  }
}

void OutputFolder::publish() {
  for (const File& file : files_) {
    if (fsync(file.descriptor_.get()) != 0) fail_to_write(file.path_);
  }
  for (const File& file : files_) {
    const std::string link = fmt::format("/proc/self/fd/{}", file.descriptor_.get());
    if (!file.is_named_ &&
        linkat(AT_FDCWD, link.c_str(), AT_FDCWD, staged(file.name_).c_str(), AT_SYMLINK_FOLLOW) != 0) {
      fail_to_write(file.path_);
    }
  }
  const fs::path whole = staged("");
  if (fs::is_directory(path_)) copy_access(path_, whole);
  sync_folder(whole);
  // The system lets a folder replace only an empty one.
  if (rename(whole.c_str(), path_.c_str()) != 0) fail_to_write(path_);
  sync_folder(path_.parent_path());
}

fs::path OutputFolder::staged(const std::string& name) {
  if (!lock_) {
    made_parents_ = true;
    fs::create_directories(path_.parent_path());
    if (mkdir(staging_.c_str(), S_IRWXU) != 0 && errno != EEXIST) fail_to_write(staging_);
    comm::Descriptor lock(open((staging_ / "lock").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, kFileMode));
    if (!lock) fail_to_write(staging_);
    if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK) fail("another run is writing {}", path_.string());
      fail_to_write(staging_);
    }
    lock_ = std::move(lock);
    fs::remove_all(staging_ / "files");
  }
  fs::path path = staging_ / "files" / name;
  fs::create_directories(path.parent_path());
  return path;
}

}  // namespace cleave::quantize
