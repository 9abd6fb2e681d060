#include "base/host.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "base/elastic_memory.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

class Host : public testing::Test {
 protected:
  Host() { write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"); }
  ~Host() override { fs::remove_all(root_); }

  void write(const std::string& file, const std::string& text) const {
    fs::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text;
  }

  fs::path root_ = fs::temp_directory_path() / ("cleave-host-" + std::to_string(getpid()));
};

TEST_F(Host, AnUnlimitedCgroupLeavesWhatTheSystemHas) {
  write("proc/self/cgroup", "0::/a\n");
  write("sys/fs/cgroup/a/memory.max", "max\n");
  write("sys/fs/cgroup/a/cpu.max", "max 100000\n");
  EXPECT_EQ(available_memory(root_), 8000 * 1024);
  EXPECT_EQ(usable_cores(root_), usable_cores(root_ / "nothing"));
}

TEST_F(Host, AnAncestorsLimitsBind) {
  write("proc/self/cgroup", "0::/a/b\n");
  write("sys/fs/cgroup/a/memory.max", "500000\n");
  write("sys/fs/cgroup/a/memory.stat", "anon 100000\nfile 300000\nshmem 20000\n");
  write("sys/fs/cgroup/a/cpu.max", "150000 100000\n");
  write("sys/fs/cgroup/a/b/memory.max", "max\n");
  EXPECT_EQ(available_memory(root_), 380000);
  EXPECT_EQ(usable_cores(root_), 1);
}

TEST_F(Host, VersionOneCgroupsBindToo) {
  write("proc/self/cgroup", "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "70000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(available_memory(root_), 70000);
  EXPECT_EQ(usable_cores(root_), 1);
}

TEST_F(Host, CoresFollowAffinity) {
  cpu_set_t before;
  cpu_set_t one;
  ASSERT_EQ(sched_getaffinity(0, sizeof before, &before), 0);
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
  EXPECT_EQ(usable_cores(root_), 1);
  sched_setaffinity(0, sizeof before, &before);
}

TEST(ElasticMemory, CommitsOnUseAndGivesBack) {
  constexpr size_t kUsed = 8 << 20;
  ElasticMemory memory(size_t{16} << 30);
  const size_t page = sysconf(_SC_PAGESIZE);
  const auto resident = [&] {
    std::vector<unsigned char> pages(kUsed / page);
    mincore(memory.data(), kUsed, pages.data());
    return std::ranges::count_if(pages, [](unsigned char flags) { return (flags & 1) != 0; });
  };
  EXPECT_EQ(resident(), 0);
  std::memset(memory.data(), 7, kUsed);
  EXPECT_EQ(resident(), kUsed / page);
  memory.release(1, kUsed - 2);
  EXPECT_EQ(resident(), 2);
  EXPECT_EQ(memory.data()[0], std::byte{7});
  EXPECT_EQ(memory.data()[kUsed - 1], std::byte{7});
}

}  // namespace
}  // namespace cleave
