#include "checkpoint/hub_cache.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <memory>

#include "base/byte_source.h"
#include "base/error.h"
#include "base/log.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

constexpr double kMebibyte = 1 << 20;

std::optional<uint64_t> size_of(const fs::path& path) {
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  return error ? std::nullopt : std::optional(size);
}

// Held until the file is closed. huggingface_hub takes the same lock, and may delete its file afterwards.
std::unique_ptr<WritableFile> lock(const fs::path& path, const std::string& name) {
  while (true) {
    auto file = std::make_unique<WritableFile>(path);
    if (flock(file->descriptor(), LOCK_EX | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK) log::info("waiting for another process that is downloading {}", name);
      while (flock(file->descriptor(), LOCK_EX) != 0) {
        if (errno != EINTR) file->fail_with_errno();
      }
    }
    struct stat status {};
    if (fstat(file->descriptor(), &status) != 0) file->fail_with_errno();
    if (status.st_nlink > 0) return file;
  }
}

}  // namespace

HubCache::HubCache(const fs::path& root, const std::string& repository) {
  std::string name = "models--" + repository;
  name.replace(name.find('/'), 1, "--");
  folder_ = root / name;
  locks_ = root / ".locks" / name;
}

fs::path HubCache::snapshot(const Revision& revision) const {
  return folder_ / "snapshots" / revision.commit;
}

std::optional<Revision> HubCache::main_revision() const {
  Revision revision{.commit = main_commit()};
  const fs::path root = snapshot(revision);
  if (!is_hash(revision.commit) || !fs::is_directory(root)) return std::nullopt;
  for (const auto& entry : fs::recursive_directory_iterator(root)) {
    if (const auto size = size_of(entry)) revision.files[entry.path().lexically_relative(root)].size = *size;
  }
  return revision;
}

uint64_t HubCache::missing_bytes(const Revision& revision, const std::vector<std::string>& names) const {
  uint64_t bytes = 0;
  for (const std::string& name : names) {
    const HubFile& file = revision.files.at(name);
    if (size_of(snapshot(revision) / name) == file.size || size_of(blob(file)) == file.size) continue;
    const uint64_t begun = size_of(partial_blob(file)).value_or(0);
    bytes += begun <= file.size ? file.size - begun : file.size;
  }
  return bytes;
}

void HubCache::add(const Revision& revision, const std::vector<std::string>& names,
                   const Downloader& download) const {
  if (const uint64_t needed = missing_bytes(revision, names); needed > 0) {
    fs::create_directories(folder_);
    if (const uint64_t free = fs::space(folder_).available; free < needed) {
      fail(
          "not enough disk space in {}: the download needs {:.0f} MiB and {:.0f} MiB are free. Make room, or "
          "set HF_HOME to a folder on another disk",
          folder_.string(), static_cast<double>(needed) / kMebibyte, static_cast<double>(free) / kMebibyte);
    }
  }
  for (const std::string& name : names) {
    const HubFile& file = revision.files.at(name);
    if (size_of(snapshot(revision) / name) == file.size) continue;
    const auto held = lock(locks_ / (file.hash + ".lock"), name);
    if (size_of(blob(file)) != file.size) {
      PartialBlob partial(partial_blob(file), file);
      download(name, partial);
      partial.rename_to(blob(file));
    }
    link(revision, name);
  }
}

void HubCache::set_main(const Revision& revision) const {
  if (main_commit() == revision.commit) return;
  // Files that an earlier revision brought, such as another quantization, must stay usable offline.
  for (const auto& [name, file] : revision.files) {
    if (size_of(blob(file)) == file.size) link(revision, name);
  }
  const auto held = lock(locks_ / "main.lock", "this model");
  fs::remove(locks_ / "main.new");
  const WritableFile reference(locks_ / "main.new");
  reference.append(revision.commit);
  reference.rename_to(folder_ / "refs/main");
}

std::string HubCache::main_commit() const {
  const fs::path reference = folder_ / "refs/main";
  return size_of(reference) ? open_file(reference)->read_all().substr(0, kSha1Digits) : "";
}

fs::path HubCache::blob(const HubFile& file) const { return folder_ / "blobs" / file.hash; }

fs::path HubCache::partial_blob(const HubFile& file) const { return blob(file) += ".incomplete"; }

void HubCache::link(const Revision& revision, const std::string& name) const {
  const HubFile& file = revision.files.at(name);
  const fs::path path = snapshot(revision) / name;
  if (size_of(path) == file.size) return;
  fs::create_directories(path.parent_path());
  fs::remove(path);
  std::error_code error;
  fs::create_symlink(blob(file).lexically_relative(path.parent_path()), path, error);
  if (error && error != std::errc::file_exists) throw fs::filesystem_error("cannot link", path, error);
}

}  // namespace cleave
