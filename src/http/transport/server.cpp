#include "http/transport/server.h"

#include <sys/resource.h>

#include <algorithm>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <thread>
#include <unordered_set>
#include <vector>

#include "base/log.h"
#include "http/transport/connection.h"

namespace cleave::http {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using Executor = asio::io_context::executor_type;

constexpr size_t kRefusedConnections = 64;  // beyond the limit, kept only to be told so
constexpr size_t kOtherFiles = 64;
constexpr std::chrono::seconds kFlushTime{2};  // for clients to take their errors at shutdown

// IPv4 is preferred, so that "localhost" is 127.0.0.1 wherever it is both.
asio::ip::address resolve(std::string host) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  asio::io_context context;
  error_code error;
  const auto found = tcp::resolver(context).resolve(host, "0", tcp::resolver::passive, error);
  if (error) fail("cannot find the address '{}': {}", host, error.message());
  for (const auto& entry : found) {
    if (entry.endpoint().address().is_v4()) return entry.endpoint().address();
  }
  return found.begin()->endpoint().address();
}

TransportLimits fit_to_open_files(TransportLimits limits) {
  constexpr size_t kSpare = kRefusedConnections + kOtherFiles;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  getrlimit(RLIMIT_NOFILE, &files);
  if (files.rlim_cur < limits.connections + kSpare) {
    limits.connections = std::max(files.rlim_cur, 2 * kSpare) - kSpare;
    log::warning("The limit on open files allows only {} connections", limits.connections);
  }
  return limits;
}

}  // namespace

class Server::Loop {
 public:
  Loop(const std::string& host, int port, Service service, const TransportLimits& limits)
      : commons_{fit_to_open_files(limits), std::move(service),
                 [this](const std::shared_ptr<Connection>& connection) { forget(connection); }} {
    listen(host, port);
    accept();
    thread_ = std::thread([this] { run(); });
  }

  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  ~Loop() {
    context_.stop();
    if (thread_.joinable()) thread_.join();
    // Their producers must stop waking the context before it goes.
    for (const auto& connection : snapshot()) connection->close();
  }

  int port() const { return port_; }

  void shut_down(std::chrono::milliseconds grace) {
    asio::post(context_, [this, grace] {
      deadline_ = Clock::now() + grace;
      acceptor_.close();
      for (const auto& connection : snapshot()) connection->drain();
      if (connections_.empty()) context_.stop();
    });
    if (thread_.joinable()) thread_.join();
  }

 private:
  void listen(const std::string& host, int port) {
    const tcp::endpoint endpoint(resolve(host), static_cast<uint16_t>(port));
    try {
      acceptor_.open(endpoint.protocol());
      acceptor_.set_option(tcp::acceptor::reuse_address(true));
      acceptor_.bind(endpoint);
      acceptor_.listen();
    } catch (const boost::system::system_error& error) {
      fail("cannot listen on {} port {}: {}", host, port, error.code().message());
    }
    port_ = acceptor_.local_endpoint().port();
  }

  void run() {
    const auto work = asio::make_work_guard(context_);
    while (!context_.stopped()) {
      try {
        context_.run();
      } catch (const std::exception& error) {
        log::error("A connection failed: {}", error.what());
      }
    }
  }

  // When there is no room for even a refusal, clients wait in the kernel's queue until the next tick.
  void accept() {
    const size_t limit = commons_.limits.connections;
    if (accepting_ || deadline_ || connections_.size() >= limit + kRefusedConnections) return;
    accepting_ = true;
    acceptor_.async_accept([this, limit](const error_code& error, Socket socket) {
      accepting_ = false;
      if (deadline_) return;
      keep_ticking();
      if (error) return;
      std::optional<HttpError> refusal;
      if (connections_.size() >= limit) {
        refusal.emplace(503, fmt::format("the server is at its limit of {} connections", limit),
                        "overloaded");
      }
      const auto connection = std::make_shared<Connection>(std::move(socket), commons_);
      connections_.insert(connection);
      connection->start(refusal);
      accept();
    });
  }

  void forget(const std::shared_ptr<Connection>& connection) {
    connections_.erase(connection);
    if (deadline_ && connections_.empty()) context_.stop();
  }

  // One timer serves every connection, so that a token costs no timer and an idle server no wake-ups.
  void keep_ticking() {
    if (ticking_) return;
    ticking_ = true;
    timer_.expires_after(commons_.limits.tick);
    timer_.async_wait([this](const error_code& /*error*/) {
      ticking_ = false;
      if (!connections_.empty()) keep_ticking();
      tick();
    });
  }

  void tick() {
    const Clock::time_point now = Clock::now();
    for (const auto& connection : snapshot()) {
      connection->tick(now);
      if (deadline_ && now > *deadline_) {
        connection->interrupt({503, "the server shut down before the request finished", "shutting_down"});
      }
    }
    if (deadline_ && now > *deadline_ + kFlushTime) context_.stop();
    accept();
  }

  // Connections leave the set while it is walked.
  std::vector<std::shared_ptr<Connection>> snapshot() const {
    return {connections_.begin(), connections_.end()};
  }

  asio::io_context context_{1};
  Commons commons_;
  asio::basic_socket_acceptor<tcp, Executor> acceptor_{context_};
  asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor> timer_{context_};
  std::unordered_set<std::shared_ptr<Connection>> connections_;
  std::optional<Clock::time_point> deadline_;  // set while shutting down
  bool accepting_ = false;
  bool ticking_ = false;
  int port_ = 0;
  std::thread thread_;
};

Server::Server(const std::string& host, int port, Service service, const TransportLimits& limits)
    : loop_(std::make_unique<Loop>(host, port, std::move(service), limits)) {}

Server::~Server() = default;

int Server::port() const { return loop_->port(); }

void Server::shut_down(std::chrono::milliseconds grace) { loop_->shut_down(grace); }

bool is_loopback(const std::string& host) { return resolve(host).is_loopback(); }

}  // namespace cleave::http
