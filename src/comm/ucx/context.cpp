#include "comm/ucx/context.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <ucm/api/ucm.h>
#include <ucp/api/ucp.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "base/error.h"
#include "base/log.h"

namespace cleave::comm {
namespace {

using Settings = std::vector<std::pair<const char*, std::string>>;

thread_local bool quiet = false;

ucs_log_func_rc_t forward_to_log(const char*, unsigned, const char*, ucs_log_level_t level,
                                 const ucs_log_component_config_t*, const char* format, va_list arguments) {
  std::array<char, 1024> text{};
  std::vsnprintf(text.data(), text.size(), format, arguments);
  // Anything below a warning comes only if UCX_LOG_LEVEL asks for it.
  const log::Level ours = level > UCS_LOG_LEVEL_WARN ? log::Level::info
                          : quiet                    ? log::Level::debug
                                                     : log::Level::warning;
  log::write(ours, fmt::format("UCX: {}", text.data()));
  return UCS_LOG_FUNC_RC_STOP;
}

// Merely loading UCX takes over SIGHUP and the crash signals, so this cannot wait for the first fabric.
[[gnu::constructor]] void tame_ucx() {
  if (ucs_global_opts.handle_errors != 0) {
    const auto& taken = ucs_global_opts.error_signals;
    std::for_each_n(taken.signals, taken.count, ucs_debug_disable_signal);
  }
  if (ucs_global_opts.debug_signo > 0)
    ucs_debug_disable_signal(static_cast<int>(ucs_global_opts.debug_signo));
  ucs_global_opts.handle_errors = 0;
  ucs_log_push_handler(forward_to_log);
}

// These settings win over the user's UCX_* variables: safety rests on them, or both ends must agree on them.
UcxContext make_context(Settings settings, std::string_view purpose) {
  settings.insert(settings.end(), {
                                      {"RNDV_THRESH", "inf"},
                                      // A zero-copy TCP send completes twice if the peer dies during it.
                                      {"ZCOPY_THRESH", "inf"},
                                      {"PROTO_ENABLE", "n"},
                                      {"RCACHE_ENABLE", "n"},
                                      {"ADAPTIVE_PROGRESS", "n"},
                                      {"USE_MT_MUTEX", "y"},  // spin locks suit only cores of one's own
                                  });
  const auto check = [&](ucs_status_t status) {
    if (status != UCS_OK) fail("UCX cannot use {}: {}", purpose, ucs_status_string(status));
  };
  ucp_config_t* config = nullptr;
  check(ucp_config_read(nullptr, nullptr, &config));
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> owner(config, ucp_config_release);
  for (const auto& [name, value] : settings) check(ucp_config_modify(config, name, value.c_str()));

  const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES,
                            .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  check(ucp_init(&params, config, &context));
  return {context, ucp_cleanup};
}

std::string interface_of(const SocketAddress& host) {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) fail("cannot list the network interfaces: {}", system_reason());
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  const bool loopback = host.family() == AF_INET && host.ip()[0] == IN_LOOPBACKNET;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr) continue;
    if (loopback ? (entry->ifa_flags & IFF_LOOPBACK) != 0 : SocketAddress(entry->ifa_addr) == host) {
      const std::string label = entry->ifa_name;
      return label.substr(0, label.find(':'));
    }
  }
  fail("no network interface of this machine has the address {}", host.host());
}

// Each with a comma before it. UCX_NET_DEVICES may choose among them.
std::string rdma_ports() {
  const char* variable = std::getenv("UCX_NET_DEVICES");
  const std::string chosen = fmt::format(",{},", variable != nullptr ? variable : "all");
  std::string ports;
  std::error_code none;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", none)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", none)) {
      const std::string name =
          fmt::format(",{}:{}", device.path().filename().c_str(), port.path().filename().c_str());
      if (chosen == ",all," || chosen.find(name + ",") != std::string::npos) ports += name;
    }
  }
  return ports;
}

}  // namespace

UcxContext shared_memory_context() {
  return make_context(
      {
          {"TLS", "posix"},  // System V segments would be open to the user's group
          {"USE_PROC_LINK", "y"},
          {"DIR", "/dev/shm"},
          {"MM_HUGETLB_MODE", "n"},
          {"MM_ERROR_HANDLING", "y"},
          {"KEEPALIVE_INTERVAL", "inf"},  // the lifeline does that
          // A little over 4 MiB can wait in the queue, whose places are given back one by one.
          {"MM_FIFO_SIZE", "128"},
          {"MM_FIFO_ELEM_SIZE", "128"},
          {"MM_SEG_SIZE", "33280"},
          {"MM_FIFO_RELEASE_FACTOR", "0"},
          {"MM_RX_BUFS_GROW", "136"},
          {"MM_RX_MAX_BUFS", "-1"},  // at a limit, UCX drops messages
      },
      "shared memory");
}

UcxContext network_context(const SocketAddress& host) {
  const std::string interface = interface_of(host);
  if (!std::filesystem::exists("/sys/class/net/" + interface)) {
    fail("UCX cannot find {} in /sys/class/net: in a new network namespace, mount /sys again", interface);
  }
  const std::string rdma = rdma_ports();
  return make_context(
      {
          {"TLS", rdma.empty() ? "tcp" : "tcp,ib"},
          {"NET_DEVICES", interface + rdma},
          {"AF_PRIO", host.family() == AF_INET6 ? "inet6" : "inet"},
          {"CONN_NB", "y"},
          // In a batch of events, UCX aborts if one closes the socket that the next is about.
          {"MAX_POLL", "1"},
          {"PUT_ENABLE", "n"},
          {"TX_SEG_SIZE", "128k"},
          {"RX_SEG_SIZE", "128k"},
      },
      fmt::format("{} on the interface {}", host.host(), interface));
}

SocketAddress ucx_host(const std::string& host) {
  const SocketAddress address = SocketAddress::from_ip(host);
  return address.host() == "::1" ? SocketAddress::from_ip("127.0.0.1") : address;
}

QuietUcx::QuietUcx() : was_quiet_(std::exchange(quiet, true)) {}

QuietUcx::~QuietUcx() { quiet = was_quiet_; }

}  // namespace cleave::comm

// UCX calls this while it loads, before any code of ours could change a setting, and its own version would at
// once rewrite the machine code of libc's mmap and its relatives. The sanitizers may not have started yet.
extern "C" __attribute__((no_sanitize("address", "thread"))) void ucm_set_global_opts(
    const ucm_global_config_t* options) {
  ucm_global_opts = *options;
  ucm_global_opts.enable_events = 0;
}
