#include "quantize/output_folder.h"

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <set>

#include "base/byte_source.h"
#include "base/error.h"
#include "checkpoint/expect_error.h"

namespace cleave::quantize {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

struct Output : testing::Test {
  ~Output() override { fs::remove_all(root); }

  Names listing() const {
    Names names;
    for (const auto& entry : fs::recursive_directory_iterator(root))
      names.insert(entry.path().lexically_relative(root));
    return names;
  }

  std::string pattern = testing::TempDir() + "cleave-output-XXXXXX";
  fs::path root = mkdtemp(pattern.data());
};

TEST_F(Output, AppearsOnlyWhenPublished) {
  OutputFolder(root / "abandoned").add("a", "lost");
  {
    OutputFolder folder(root / "out/");
    folder.add("inner/a", "kept");
    EXPECT_FALSE(fs::exists(root / "out"));
    folder.publish();
  }
  EXPECT_EQ(listing(), (Names{"out", "out/inner", "out/inner/a"}));
  EXPECT_EQ(open_file(root / "out/inner/a")->read_all(), "kept");
}

TEST_F(Output, KeepsAFileThatAppearsMeanwhile) {
  fs::create_directory(root / "out");
  {
    OutputFolder folder(root / "out");
    folder.add("a", "ours");
    std::ofstream(root / "out/a") << "theirs";
    EXPECT_THROW(folder.publish(), Error);
  }
  EXPECT_EQ(listing(), (Names{"out", "out/a"}));
  EXPECT_EQ(open_file(root / "out/a")->read_all(), "theirs");
  EXPECT_THROW(OutputFolder(root / "out"), Error);
  EXPECT_THROW(OutputFolder(root / "out/a"), Error);
}

TEST_F(Output, ClearsWhatAKilledRunLeft) {
  fs::create_directories(root / ".out.cleave-partial/files");
  std::ofstream(root / ".out.cleave-partial/files/stale") << "half";
  {
    OutputFolder folder(root / "out");
    folder.add("a", "whole");
    folder.publish();
  }
  EXPECT_EQ(listing(), (Names{"out", "out/a"}));
}

TEST_F(Output, KeepsTheModeAndGroupOfAnEmptyFolder) {
  const fs::path out = root / "out";
  const gid_t group = geteuid() == 0 ? 12345 : getegid();
  ASSERT_EQ(mkdir(out.c_str(), 0700), 0);
  const bool is_regrouped = chown(out.c_str(), geteuid(), group) == 0;
  OutputFolder folder(out);
  folder.add("a", "private");
  folder.publish();
  struct stat status {};
  ASSERT_EQ(stat(out.c_str(), &status), 0);
  EXPECT_EQ(status.st_mode & 0777, 0700);
  EXPECT_EQ(status.st_gid, is_regrouped ? group : getegid());
  EXPECT_EQ(fs::status(root / ".out.cleave-partial").permissions() & fs::perms::all, fs::perms::owner_all);
}

TEST_F(Output, LeavesNoParentsAfterAFailure) {
  {
    OutputFolder folder(root / "new/er/out");
    folder.add("a", "lost");
    EXPECT_THROW(
        {
          folder.add("a", "has the same name");
          folder.publish();
        },
        Error);
  }
  EXPECT_EQ(listing(), Names{});
}

TEST_F(Output, RefusesAtOnceAParentThatCannotHoldIt) {
  std::ofstream(root / "file") << "no folder";
  expect_error([&] { const OutputFolder folder(root / "file/new/out"); }, {"file must be a writable folder"});
}

TEST_F(Output, RefusesMoreThanTheDiskHolds) {
  const OutputFolder folder(root / "out");
  EXPECT_NO_THROW(folder.expect_bytes(1));
  EXPECT_THROW(folder.expect_bytes(uint64_t{1} << 62), Error);
}

}  // namespace
}  // namespace cleave::quantize
