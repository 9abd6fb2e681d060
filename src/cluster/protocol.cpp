#include "cluster/protocol.h"

#include "cluster/codec.h"

namespace cleave {

std::string encode_frame(const ToServer& message) { return codec::encode(message); }

std::string encode_frame(const ToWorker& message) { return codec::encode(message); }

ToServer decode_to_server(std::string_view frame) {
  std::string_view start = frame;
  if (codec::read<uint8_t>(start) == ToServer(Hello{}).index()) {
    if (const auto version = codec::read<uint32_t>(start); version != kProtocolVersion) {
      fail("the worker speaks protocol version {} and the server version {}; run the same release on both",
           version, kProtocolVersion);
    }
  }
  return codec::decode<ToServer>(frame);
}

ToWorker decode_to_worker(std::string_view frame) { return codec::decode<ToWorker>(frame); }

}  // namespace cleave
