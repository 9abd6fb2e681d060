#include "checkpoint/partial_blob.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

#include "base/byte_source.h"
#include "base/error.h"

namespace cleave {
namespace {

constexpr uint64_t kReadBytes = 1 << 20;

std::shared_ptr<EVP_MD_CTX> new_hash() { return {EVP_MD_CTX_new(), EVP_MD_CTX_free}; }

}  // namespace

WritableFile::WritableFile(std::filesystem::path path) : path_(std::move(path)) {
  std::filesystem::create_directories(path_.parent_path());
  descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_with_errno();
}

WritableFile::~WritableFile() { close(descriptor_); }

void WritableFile::append(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail_with_errno();
    if (count > 0) bytes.remove_prefix(count);
  }
}

void WritableFile::rename_to(const std::filesystem::path& target) const {
  if (fsync(descriptor_) != 0) fail_with_errno();
  std::filesystem::create_directories(target.parent_path());
  std::filesystem::rename(path_, target);
}

void WritableFile::fail_with_errno() const {
  const std::error_code cause(errno, std::generic_category());
  throw std::filesystem::filesystem_error("cannot write", path_, cause);
}

PartialBlob::PartialBlob(const std::filesystem::path& path, HubFile expected)
    : file_(path), expected_(std::move(expected)), hash_(new_hash()) {
  const auto earlier = open_file(path);
  if (earlier->size() > expected_.size) {
    clear();
    return;
  }
  start_hash();
  std::vector<std::byte> piece;
  for (; size_ < earlier->size(); size_ += piece.size()) {
    piece.resize(std::min(kReadBytes, earlier->size() - size_));
    earlier->read(size_, piece);
    EVP_DigestUpdate(hash_.get(), piece.data(), piece.size());
  }
}

bool PartialBlob::matches_hash() const {
  const auto finished = new_hash();
  std::vector<unsigned char> digest(expected_.hash.size() / 2);
  return EVP_MD_CTX_copy_ex(finished.get(), hash_.get()) == 1 &&
         EVP_DigestFinal_ex(finished.get(), digest.data(), nullptr) == 1 &&
         fmt::format("{:02x}", fmt::join(digest, "")) == expected_.hash;
}

void PartialBlob::append(std::string_view bytes) {
  file_.append(bytes);
  EVP_DigestUpdate(hash_.get(), bytes.data(), bytes.size());
  size_ += bytes.size();
}

void PartialBlob::clear() {
  if (ftruncate(file_.descriptor(), 0) != 0) file_.fail_with_errno();
  size_ = 0;
  start_hash();
}

void PartialBlob::start_hash() {
  const bool in_lfs = expected_.hash.size() == kSha256Digits;
  if (EVP_DigestInit_ex(hash_.get(), in_lfs ? EVP_sha256() : EVP_sha1(), nullptr) != 1) {
    fail("OpenSSL cannot compute the checksums of downloads");
  }
  if (in_lfs) return;
  const std::string header = fmt::format("blob {}", expected_.size);
  EVP_DigestUpdate(hash_.get(), header.c_str(), header.size() + 1);  // git hashes the closing zero too
}

}  // namespace cleave
