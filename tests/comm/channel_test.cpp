#include "comm/channel.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <random>
#include <thread>

#include "comm/child.h"
#include "comm/socket.h"
#include "comm/tls_channel.h"

namespace cleave::comm {
namespace {

constexpr const char* kSecret = "sixteen bytes or more";

template <class Item>
class Inbox {
 public:
  void put(Item item) {
    const std::lock_guard lock(mutex_);
    items_.push_back(std::move(item));
    filled_.notify_all();
  }
  Item take() {
    std::unique_lock lock(mutex_);
    if (!filled_.wait_for(lock, kPatience, [&] { return !items_.empty(); })) fail("nothing came");
    Item item = std::move(items_.front());
    items_.pop_front();
    return item;
  }
  bool empty() {
    const std::lock_guard lock(mutex_);
    return items_.empty();
  }

 private:
  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<Item> items_;
};

struct End {
  explicit End(std::unique_ptr<Channel> made) : channel(std::move(made)) {
    channel->start({[this](std::string frame) {
                      if (frame == "nonsense") fail("that makes no sense");
                      frames.put(std::move(frame));
                    },
                    [this](const std::string& reason) { closed.put(reason); }});
  }

  Inbox<std::string> frames;
  Inbox<std::string> closed;
  std::unique_ptr<Channel> channel;
};

struct Server {
  explicit Server(const std::string& where = "127.0.0.1:0")
      : gate(make_gate(kSecret, [this](std::unique_ptr<Channel> one) { admitted.put(std::move(one)); })),
        address(gate->listen(where)) {}

  Inbox<std::unique_ptr<Channel>> admitted;
  std::unique_ptr<Gate> gate;
  std::string address;
};

bool ready(pollfd watched) { return poll_until({&watched, 1}, Clock::now() + kPatience); }

bool hangs_up(const Descriptor& socket) { return ready({socket.get(), POLLRDHUP, 0}); }

// Holds the secret, but keeps to no framing.
TlsSession raw_member(const std::string& address) {
  TlsSession session(TlsContext(TlsContext::Side::client, kSecret), connect_to(address, kPatience));
  while (!session.handshake() && ready(session.watch())) {
  }
  return session;
}

TEST(Channel, CarriesFramesOfAnySizeBothWaysInOrder) {
  Server server;
  End worker(connect_channel(server.address, kSecret));
  End coordinator(server.admitted.take());
  std::vector<std::string> frames;
  for (const size_t size : {0, 1, 16379, 16380, 16383, 16384, 12 << 20, 0})
    frames.push_back(random_bytes(size));
  std::mt19937 random(1);
  while (frames.size() < 200) frames.push_back(random_bytes(random() % (1U << random() % 18)));
  for (const std::string& frame : frames) {
    worker.channel->send(frame);
    coordinator.channel->send(frame);
  }
  for (const std::string& frame : frames) {
    ASSERT_TRUE(coordinator.frames.take() == frame);
    ASSERT_TRUE(worker.frames.take() == frame);
  }
}

TEST(Channel, KeepsEachThreadsFramesWholeAndInOrder) {
  Server server;
  End worker(connect_channel(server.address, kSecret));
  End coordinator(server.admitted.take());
  std::vector<std::jthread> senders;
  for (const char name : {'a', 'b', 'c'}) {
    senders.emplace_back([&, name] {
      for (size_t i = 1; i <= 100; ++i) worker.channel->send(std::string(i * 500, name));
    });
  }
  std::array<size_t, 3> counts{};
  for (int i = 0; i < 300; ++i) {
    const std::string frame = coordinator.frames.take();
    ASSERT_TRUE(frame == std::string(++counts.at(frame.at(0) - 'a') * 500, frame[0]));
  }
}

TEST(Channel, TakesNamesAndKnowsBothHosts) {
  Server server;
  const auto worker = connect_channel("localhost" + server.address.substr(server.address.find(':')), kSecret);
  EXPECT_EQ(worker->peer_host(), "127.0.0.1");
  EXPECT_EQ(server.admitted.take()->peer_host(), worker->local_host());
}

TEST(Channel, WorksOverIpv6) {
  if (!message_of<Error>([] { listen_on("[::1]:0"); }).empty()) GTEST_SKIP() << "no IPv6 here";
  Server server("[::1]:0");
  EXPECT_SAYS(server.address, "[::1]:");
  EXPECT_EQ(connect_channel(server.address, kSecret)->local_host(), "::1");
  EXPECT_EQ(SocketAddress::from_ip("::ffff:127.0.0.1").host(), "127.0.0.1");
}

TEST(Channel, WorksOverASocketPair) {
  Server server;
  const auto ends = socket_pair();
  server.gate->adopt(dup(ends[0].get()));
  const int inherited = dup(ends[1].get());
  End worker(connect_channel(fmt::format("fd:{}", inherited), kSecret));
  EXPECT_EQ(fcntl(inherited, F_GETFD), FD_CLOEXEC);
  const auto coordinator = server.admitted.take();
  EXPECT_EQ(coordinator->peer_host() + worker.channel->local_host(), "");
  coordinator->send("hello");
  EXPECT_EQ(worker.frames.take(), "hello");
}

TEST(Channel, DeliversLastWordsEvenToAnEndThatKeepsWriting) {
  Server server;
  auto channel = connect_channel(server.address, kSecret);
  server.admitted.take()->send("wrong checkpoint");
  for (int i = 0; i < 100; ++i) channel->send("this would raise SIGPIPE");
  End worker(std::move(channel));
  EXPECT_EQ(worker.frames.take(), "wrong checkpoint");
  EXPECT_SAYS(worker.closed.take(), "connection");
}

TEST(Channel, ClosesWithAHandlersException) {
  Server server;
  End worker(connect_channel(server.address, kSecret));
  End coordinator(server.admitted.take());
  worker.channel->send("nonsense");
  worker.channel->send("too late");
  EXPECT_EQ(coordinator.closed.take(), "that makes no sense");
  EXPECT_TRUE(coordinator.frames.empty());
  EXPECT_SAYS(worker.closed.take(), "connection");
}

TEST(Channel, RefusesAnOversizeFrame) {
  Server server;
  TlsSession member = raw_member(server.address);
  End coordinator(server.admitted.take());
  member.write({"\x01\x00\x00\x10", 4});
  EXPECT_SAYS(coordinator.closed.take(), "268435457 bytes is over the limit");
}

TEST(Channel, NeverDeliversAGarbledOrCutFrame) {
  for (const bool garbled : {true, false}) {
    Server server;
    TlsSession member = raw_member(server.address);
    End coordinator(server.admitted.take());
    member.write({"\x09\x00\x00\x00half", 8});
    const std::string record = std::string("\x17\x03\x03\x00\x20", 5) + std::string(32, 'x');
    if (garbled) send(member.socket(), record.data(), record.size(), 0);
    shutdown(member.socket(), SHUT_WR);
    EXPECT_SAYS(coordinator.closed.take(), garbled ? "TLS failed" : "closed the connection");
    EXPECT_TRUE(coordinator.frames.empty());
  }
}

void join_and_idle(Child& self) {
  const End worker(connect_channel(self.hear(), kSecret));
  self.hear();
}

TEST(Channel, ClosesWhenThePeerIsKilledInMidFrame) {
  Child child(join_and_idle);
  Server server;
  child.tell(server.address);
  End coordinator(server.admitted.take());
  child.freeze();
  coordinator.channel->send(std::string(32 << 20, 'x'));
  child.kill();
  EXPECT_SAYS(coordinator.closed.take(), "connection");
}

TEST(Channel, BoundsWhatItQueuesForAFrozenPeer) {
  Child child(join_and_idle);
  Server server;
  child.tell(server.address);
  End coordinator(server.admitted.take());
  child.freeze();
  constexpr size_t kFrame = 32 << 20;
  for (size_t sent = 0; sent <= kMaxQueuedBytes; sent += kFrame)
    coordinator.channel->send(std::string(kFrame, 'x'));
  EXPECT_SAYS(coordinator.closed.take(), "MiB unread");
}

TEST(Gate, RefusesAnotherSecret) {
  Server server;
  EXPECT_SAYS(message_of<Error>([&] { connect_channel(server.address, "not the same secret"); }),
              "has another secret");
  server.gate.reset();
  EXPECT_TRUE(server.admitted.empty());
}

TEST(Gate, NamesWhatIsWrong) {
  Server server;
  EXPECT_SAYS(message_of<Error>([] { make_gate("short", nullptr); }), "secret is too short");
  EXPECT_SAYS(message_of<Error>([&] { connect_channel(server.address, ""); }), "secret is too short");
  EXPECT_SAYS(message_of<Error>([&] { server.gate->listen(server.address); }), "using that port");
  for (const char* address :
       {"", "localhost", ":80", "localhost:", "localhost:65536", "localhost:8x", "::1:80"}) {
    EXPECT_SAYS(message_of<Error>([&] { server.gate->listen(address); }), "is not HOST:PORT");
  }
  EXPECT_SAYS(message_of<Error>([] { connect_channel("fd:x", kSecret); }), "does not name a descriptor");
  EXPECT_SAYS(message_of<Error>([] { connect_channel("fd:99999", kSecret); }), "not an open stream socket");
  server.gate.reset();
  EXPECT_SAYS(message_of<Unavailable>([&] { connect_channel(server.address, kSecret); }), "cannot reach");
}

TEST(Gate, IsToldApartFromAnotherKindOfServer) {
  const auto ends = socket_pair();
  const std::string_view answer = "HTTP/1.1 400 Bad Request\r\n\r\n";
  send(ends[0].get(), answer.data(), answer.size(), 0);
  EXPECT_SAYS(message_of<Error>([&] { connect_channel(fmt::format("fd:{}", dup(ends[1].get())), kSecret); }),
              "is not where a Cleave server takes in workers");
}

TEST(Gate, AdmitsAMemberAmongStrangersAndLogsFewOfThem) {
  testing::internal::CaptureStderr();
  {
    Server server;
    std::vector<Descriptor> strangers(200);
    for (Descriptor& stranger : strangers) stranger = connect_to(server.address, kPatience);
    const std::string_view request = "GET / HTTP/1.1\r\n\r\n";
    send(strangers.back().get(), request.data(), request.size(), 0);
    End worker(connect_channel(server.address, kSecret));
    server.admitted.take()->send("welcome");
    EXPECT_EQ(worker.frames.take(), "welcome");
    EXPECT_TRUE(hangs_up(strangers.front()));
    EXPECT_TRUE(hangs_up(strangers.back()));
  }
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_SAYS(log, "refused a connection from 127.0.0.1: too many handshakes");
  EXPECT_EQ(std::ranges::count(log, '\n'), 10);
}

}  // namespace
}  // namespace cleave::comm
