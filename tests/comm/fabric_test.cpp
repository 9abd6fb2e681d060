#include "comm/fabric.h"

#include <gtest/gtest.h>
#include <linux/capability.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>
#include <vector>

#include "base/error.h"
#include "comm/channel.h"
#include "comm/child.h"
#include "comm/socket.h"

namespace cleave::comm {
namespace {

using namespace std::chrono_literals;

constexpr LinkKey kKey{1, 2, 3};
constexpr const char* kLoopback = "127.0.0.1";
constexpr size_t kLong = 24 << 20;  // more than any queue or socket holds

std::span<std::byte> bytes(std::string& text) { return std::as_writable_bytes(std::span(text)); }

// Waking often would hide a lost event, so each wait may last to the end.
void run_until(Fabric& fabric, const std::function<bool()>& done,
               std::chrono::milliseconds each = kPatience) {
  const Clock::time_point deadline = Clock::now() + kPatience;
  while (!done()) {
    fabric.wait(each);
    if (Clock::now() > deadline) fail("it never happened");
  }
}

void run_until(Fabric& fabric, const Link& link, LinkState state) {
  run_until(fabric, [&] { return link.state() >= state; });
  ASSERT_EQ(link.state(), state) << link.failure();
}

size_t await(Fabric& fabric, Link& link, int slot) {
  std::optional<size_t> size;
  run_until(fabric, [&] { return (size = link.received(slot)) || link.state() == LinkState::broken; });
  if (!size) throw Error(link.failure());
  return *size;
}

std::unique_ptr<Link> meet(Fabric& fabric, const Child& line, const LinkKey& key = kKey) {
  auto link = fabric.open(key, kLoopback);
  line.tell(link->address());
  link->connect(line.hear());
  return link;
}

std::vector<int> open_descriptors() {
  std::vector<int> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    found.push_back(std::stoi(entry.path().filename()));
  }
  return found;
}

std::vector<SocketAddress> listeners() {
  std::vector<SocketAddress> found;
  for (const int socket : open_descriptors()) {
    int listening = 0;
    socklen_t size = sizeof listening;
    getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size);
    const SocketAddress address = SocketAddress::local_end(socket);
    if (listening != 0 && address && std::ranges::count(found, address) == 0) found.push_back(address);
  }
  return found;
}

// Two ends in this process.
struct Pair {
  Pair(Fabric& fabric, const LinkKey& second_key = kKey, const std::string& host = kLoopback)
      : first(fabric.open(kKey, host)), second(fabric.open(second_key, host)) {
    first->connect(second->address());
    second->connect(first->address());
  }

  std::unique_ptr<Link> first;
  std::unique_ptr<Link> second;
};

class Links : public testing::TestWithParam<bool> {
 protected:
  static std::unique_ptr<Fabric> new_fabric() {
    return make_fabric(GetParam() ? FabricOptions{"", true} : FabricOptions{kLoopback, false});
  }

  // A child that sends back whatever comes in slot 0.
  static void echo(Child& self) {
    const auto fabric = new_fabric();
    std::string buffer(kLong, '\0');
    const auto link = meet(*fabric, self);
    while (true) {
      link->expect(0, bytes(buffer));
      link->send(0, bytes(buffer).first(await(*fabric, *link, 0)));
      run_until(*fabric, [&] { return !link->sending(0); });
    }
  }

  void start_round_trip(Link& link, size_t size) {
    out_ = random_bytes(size);
    back_.assign(size, '\0');
    link.expect(0, bytes(back_));
    link.send(0, bytes(out_));
  }

  bool finish_round_trip(Fabric& fabric, Link& link) {
    return await(fabric, link, 0) == out_.size() && back_ == out_;
  }

  std::string out_;
  std::string back_;
};

INSTANTIATE_TEST_SUITE_P(Over, Links, testing::Bool(),
                         [](const auto& info) { return info.param ? "SharedMemory" : "Tcp"; });

TEST_P(Links, CarryMessagesOfAnySizeBetweenProcesses) {
  const Child child(echo);
  const auto fabric = new_fabric();
  const auto link = meet(*fabric, child);
  std::vector<size_t> sizes{4096, 0, 1, kLong};  // the first is sent before the link is up
  std::mt19937 random(2);
  while (sizes.size() < 60) sizes.push_back(random() % (1U << random() % 21));
  for (const size_t size : sizes) {
    start_round_trip(*link, size);
    ASSERT_TRUE(finish_round_trip(*fabric, *link)) << size;
  }
  EXPECT_EQ(link->transport(), GetParam() ? "shared memory" : "tcp");
  EXPECT_EQ(link->received(0), std::nullopt);
}

TEST_P(Links, KeepSlotsApartAndHoldEarlyMessages) {
  const auto fabric = new_fabric();
  std::array<std::string, 3> sent{random_bytes(6 << 20), "next", "other slot"};
  back_.resize(sent[0].size());
  const Pair pair(*fabric);
  for (const int index : {0, 1, 2}) {
    pair.first->send(index / 2, bytes(sent[index]));
    run_until(*fabric, [&] { return !pair.first->sending(index / 2); });
  }
  for (const int index : {2, 0, 1}) {
    pair.second->expect(index / 2, bytes(back_));
    EXPECT_TRUE(back_.substr(0, await(*fabric, *pair.second, index / 2)) == sent[index]);
  }
}

TEST_P(Links, BreakOnAMessageLongerThanItsBuffer) {
  const auto fabric = new_fabric();
  for (const size_t room : {10, 300000}) {
    out_.assign(room + 1, 'x');
    back_.assign(room + 1, '.');
    const Pair pair(*fabric);
    pair.second->expect(1, bytes(back_).first(room));
    pair.first->send(1, bytes(out_));
    run_until(*fabric, *pair.second, LinkState::broken);
    EXPECT_SAYS(pair.second->failure(), "longer than its buffer");
    EXPECT_EQ(pair.second->received(1), std::nullopt);
    EXPECT_EQ(back_.back(), '.');
    run_until(*fabric, *pair.first, LinkState::broken);
  }
}

TEST_P(Links, NeverComeUpWithAnotherKey) {
  const auto fabric = new_fabric();
  const Pair pair(*fabric, LinkKey{9});
  out_ = "private";
  back_ = ".......";
  pair.first->send(0, bytes(out_));
  pair.second->expect(0, bytes(back_));
  run_until(*fabric, *pair.first, LinkState::broken);
  run_until(*fabric, *pair.second, LinkState::broken);
  EXPECT_SAYS(pair.first->failure() + pair.second->failure(), "does not have this link's key");
  EXPECT_EQ(pair.first->transport() + pair.second->transport(), "");
  EXPECT_EQ(back_, ".......");
}

TEST_P(Links, BreakOnAGarbledOrStaleAddress) {
  const auto fabric = new_fabric();
  const std::string stale = fabric->open(kKey, kLoopback)->address();
  std::string flipped = stale;
  flipped[80] ^= 1;
  for (const std::string& address : {std::string(), stale.substr(0, 90), flipped, stale}) {
    const auto link = fabric->open(kKey, kLoopback);
    link->connect(address);
    run_until(*fabric, *link, LinkState::broken);
    EXPECT_SAYS(link->failure(), address == stale ? "peer" : "garbled");
  }
}

TEST_P(Links, DeliverTheLastMessageOfAPeerThatCloses) {
  const auto fabric = new_fabric();
  Pair pair(*fabric);
  run_until(*fabric, *pair.first, LinkState::up);
  run_until(*fabric, *pair.second, LinkState::up);
  out_ = "bye";
  back_ = "...";
  pair.second->expect(0, bytes(back_));
  pair.first->send(0, bytes(out_));
  pair.first.reset();
  run_until(*fabric, *pair.second, LinkState::broken);
  EXPECT_EQ(pair.second->received(0), 3);
  EXPECT_EQ(back_, "bye");
}

TEST_P(Links, OutliveAPeerKilledAtAnyMomentAndLeakNothing) {
  const size_t descriptors = open_descriptors().size();
  for (const int waits : {0, 1, 3, 10, 30, 100}) {
    const Child victim(echo);
    const auto fabric = new_fabric();
    const auto link = meet(*fabric, victim);
    start_round_trip(*link, kLong / 2);
    for (int i = 0; i < waits; ++i) fabric->wait(i % 2 * 1ms);
    victim.kill();
    run_until(*fabric, [&] { return link->state() == LinkState::broken; });
    EXPECT_FALSE(link->sending(0));
    EXPECT_TRUE(!link->received(0) || back_ == out_);
  }
  EXPECT_EQ(open_descriptors().size(), descriptors);
}

// Which end's connection wins depends on their ports, hence the rounds.
TEST_P(Links, OutliveAPeerKilledWhileBothConnect) {
  for (int round = 0; round < 10; ++round) {
    const Child victim([](Child& self) {
      const auto fabric = new_fabric();
      const auto link = meet(*fabric, self);
      fabric->wait(2ms);
      self.tell("connecting");
      self.hear();
    });
    const auto fabric = new_fabric();
    const auto link = fabric->open(kKey, kLoopback);
    const std::string address = victim.hear();
    victim.tell(link->address());
    victim.hear();
    link->connect(address);
    victim.kill();
    run_until(*fabric, [&] { return link->state() == LinkState::broken; });
    EXPECT_SAYS(link->failure(), "peer");
  }
}

TEST_P(Links, WorkBesideAFrozenPeerAndResumeWithIt) {
  const Child sleeper(echo);
  const Child other(echo);
  const auto fabric = new_fabric();
  std::string stuck = random_bytes(kLong);
  std::string returned(kLong, '\0');
  auto frozen = meet(*fabric, sleeper);
  const auto healthy = meet(*fabric, other);
  run_until(*fabric, *frozen, LinkState::up);
  sleeper.freeze();
  frozen->expect(0, bytes(returned));
  frozen->send(0, bytes(stuck));
  start_round_trip(*healthy, 1 << 20);
  EXPECT_TRUE(finish_round_trip(*fabric, *healthy));
  EXPECT_TRUE(frozen->sending(0));

  sleeper.thaw();
  EXPECT_EQ(await(*fabric, *frozen, 0), kLong);
  EXPECT_TRUE(returned == stuck);

  sleeper.freeze();
  frozen->send(0, bytes(stuck));
  frozen.reset();
  start_round_trip(*healthy, 4096);
  EXPECT_TRUE(finish_round_trip(*fabric, *healthy));
}

TEST_P(Links, MoveDataAndBeatWhileTheOwnerIsBusy) {
  const Child child([](Child& self) {
    const auto fabric = new_fabric();
    std::string message(kLong, 'x');
    const auto link = meet(*fabric, self);
    run_until(*fabric, *link, LinkState::up);
    link->send(0, bytes(message));
    const Fabric::Busy busy(*fabric);
    self.hear();
  });
  const auto fabric = new_fabric();
  back_.resize(kLong);
  const auto link = meet(*fabric, child);
  link->expect(0, bytes(back_));
  EXPECT_EQ(await(*fabric, *link, 0), kLong);
  const uint64_t signs = link->signs_of_life();
  run_until(
      *fabric, [&] { return link->signs_of_life() >= signs + 2; }, 10ms);

  child.freeze();
  fabric->wait(1ms);
  const uint64_t last = link->signs_of_life();
  const Fabric::Busy busy(*fabric);
  std::this_thread::sleep_for(20ms);
  EXPECT_EQ(link->signs_of_life(), last) << "our own beats are no sign of the peer";
}

TEST(Fabric, SendsFourMebibytesThroughSharedMemoryUnattended) {
  const auto fabric = make_fabric({});
  std::string message(4 << 20, 'x');
  const Pair pair(*fabric);
  run_until(*fabric, *pair.first, LinkState::up);
  pair.first->send(0, bytes(message));
  EXPECT_FALSE(pair.first->sending(0));
}

TEST(Fabric, WakesFromAnotherThreadOrBeforehand) {
  const auto fabric = make_fabric({});
  fabric->wake();
  fabric->wait(std::chrono::milliseconds::max());
  std::atomic<bool> woken = false;
  const std::jthread waker([&] {
    std::this_thread::sleep_for(10ms);
    woken = true;
    fabric->wake();
  });
  fabric->wait(std::chrono::milliseconds::max());
  EXPECT_TRUE(woken);
}

TEST(Fabric, KeepsSharedMemoryPrivateAndNamelessAndDoesNotListen) {
  const auto fabric = make_fabric({});
  const auto link = fabric->open(kKey, kLoopback);
  EXPECT_TRUE(listeners().empty());
  int segments = 0;
  for (const int descriptor : open_descriptors()) {
    std::error_code closed;
    const std::string name =
        std::filesystem::read_symlink(fmt::format("/proc/self/fd/{}", descriptor), closed);
    struct stat status {};
    if (!name.starts_with("/memfd:cleave") || fstat(descriptor, &status) != 0) continue;
    ++segments;
    EXPECT_EQ(status.st_mode & 0777, 0600);
  }
  EXPECT_GT(segments, 0);
}

TEST(Fabric, PrefersSharedMemoryAndThenStopsListening) {
  const auto fabric = make_fabric({kLoopback, true});
  const Pair pair(*fabric);
  run_until(*fabric, *pair.first, LinkState::up);
  EXPECT_EQ(pair.first->transport(), "shared memory");
  EXPECT_TRUE(listeners().empty());
}

TEST(Fabric, FallsBackToTcpWhereMemoryCannotBeShared) {
  const Child child([](Child& self) {
    prctl(PR_SET_DUMPABLE, 0);  // hides its descriptors, as being another user would
    const auto fabric = make_fabric({kLoopback, true});
    const auto link = meet(*fabric, self);
    run_until(*fabric, *link, LinkState::broken);
  });
  const auto fabric = make_fabric({kLoopback, true});
  const auto link = meet(*fabric, child);
  run_until(*fabric, *link, LinkState::up);
  EXPECT_EQ(link->transport(), "tcp");
}

TEST(Fabric, SaysWhenTwoEndsHaveNoTransportInCommon) {
  const auto near = make_fabric({});
  const auto far = make_fabric({kLoopback, false});
  const auto link = near->open(kKey, kLoopback);
  link->connect(far->open(kKey, kLoopback)->address());
  EXPECT_SAYS(link->failure(), "this one has no network address");
  EXPECT_SAYS(message_of<Error>([] { make_fabric({"", false}); }), "need a network address");
  EXPECT_SAYS(message_of<Error>([] { make_fabric({"localhost"}); }), "not an IP address");
  EXPECT_SAYS(message_of<Error>([] { make_fabric({"0.0.0.0"}); }), "no network interface");
}

TEST(Fabric, ConnectsFromTheHostThatItWasGiven) {
  for (const char* host : {"127.0.0.2", "::1"}) {
    const auto fabric = make_fabric({host, false});
    const Pair pair(*fabric, kKey, host);
    run_until(*fabric, *pair.first, LinkState::up);
  }
}

// Either the kernel does not answer, or the connection is closed at once.
bool refuses(const SocketAddress& listener, const std::string& from) {
  const Descriptor caller(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
  const SocketAddress source = SocketAddress::from_ip(from);
  EXPECT_EQ(bind(caller.get(), source.get(), source.size()), 0);
  EXPECT_TRUE(connect(caller.get(), listener.get(), listener.size()) == 0 || errno == EINPROGRESS);
  pollfd answer{caller.get(), POLLOUT, 0};
  pollfd hang_up{caller.get(), POLLRDHUP, 0};
  return !poll_until({&answer, 1}, Clock::now() + 50ms) ||
         poll_until({&hang_up, 1}, Clock::now() + kPatience);
}

void expect_a_guarded_listener() {
  const auto fabric = make_fabric({kLoopback, false});
  const auto first = fabric->open(kKey, kLoopback);
  ASSERT_EQ(listeners().size(), 1);
  const SocketAddress listener = listeners().front();
  EXPECT_EQ(listener.host(), kLoopback);
  EXPECT_TRUE(refuses(listener, "127.0.0.2"));

  const auto second = fabric->open(kKey, kLoopback);
  first->connect(second->address());
  second->connect(first->address());
  run_until(*fabric, *first, LinkState::up);
  EXPECT_TRUE(refuses(listener, kLoopback));
}

TEST(Fabric, LetsInOnlyThePeersHostAndOnlyUntilTheLinkIsUp) { expect_a_guarded_listener(); }

TEST(Fabric, GuardsItsListenerWithoutPrivileges) {
  const std::jthread unprivileged([] {
    __user_cap_header_struct this_thread{_LINUX_CAPABILITY_VERSION_3, 0};
    std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> none{};
    ASSERT_EQ(syscall(SYS_capset, &this_thread, none.data()), 0);
    expect_a_guarded_listener();
  });
}

TEST(Fabric, LeavesSignalsAlone) {
  const auto fabric = make_fabric({kLoopback, true});
  const Pair pair(*fabric);
  for (const int signal : {SIGHUP, SIGILL, SIGALRM, SIGPIPE}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    EXPECT_TRUE(action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) << strsignal(signal);
  }
}

TEST(Fabric, LeavesLibcUnpatched) {
  const auto fabric = make_fabric({kLoopback, true});
  const Pair pair(*fabric);
  std::ifstream maps("/proc/self/smaps");
  int mappings = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("r-xp") == line.npos || line.find("/libc.so") == line.npos) continue;
    ++mappings;
    while (std::getline(maps, line) && !line.starts_with("Anonymous:")) {
    }
    EXPECT_SAYS(line, " 0 kB");  // a page of code that was written to is no longer the file's
  }
  EXPECT_GT(mappings, 0);
}

}  // namespace
}  // namespace cleave::comm
