#pragma once

#include <chrono>
#include <cstddef>

namespace cleave::http {

struct TransportLimits {
  size_t head_bytes = size_t{64} << 10;
  size_t body_bytes = size_t{16} << 20;
  size_t connections = 4096;

  // A request or response above `large_bytes` needs room in `buffered_bytes`, which all of them share.
  // Large requests are handled one at a time, on a thread of their own.
  size_t large_bytes = size_t{128} << 10;
  size_t buffered_bytes = size_t{256} << 20;

  // When they have no room, a client that has stalled one for this long is dropped.
  std::chrono::milliseconds crowded_stall = std::chrono::seconds(5);

  std::chrono::milliseconds idle = std::chrono::seconds(120);   // for a request to begin
  std::chrono::milliseconds head = std::chrono::seconds(30);    // for its head to arrive
  std::chrono::milliseconds body = std::chrono::seconds(120);   // for its body to arrive
  std::chrono::milliseconds stall = std::chrono::seconds(120);  // for the client to read anything
  std::chrono::milliseconds linger = std::chrono::seconds(10);  // for it to hang up after the last response
  std::chrono::milliseconds ping = std::chrono::seconds(10);    // of silence in a stream
  std::chrono::milliseconds tick = std::chrono::milliseconds(500);  // how often those are checked
};

}  // namespace cleave::http
