#pragma once

#include <openssl/types.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/error.h"
#include "comm/descriptor.h"

// TLS 1.3 with a pre-shared key and a fresh key exchange; there are no certificates.
namespace cleave::comm {

inline constexpr std::chrono::seconds kHandshakeTimeout{5};

class WrongSecret : public Error {
 public:
  WrongSecret() : Error("it has another secret") {}
};

// Sessions may outlive it.
class TlsContext {
 public:
  enum class Side { client, server };

  TlsContext(Side side, const std::string& secret);

 private:
  friend class TlsSession;

  std::shared_ptr<SSL_CTX> context_;
};

// No call blocks. Each throws Unavailable if the connection is lost, and Error if the peer breaks the
// protocol.
class TlsSession {
 public:
  TlsSession(const TlsContext& context, Descriptor socket);

  // True once both ends have proved the secret; until then, call it whenever watch() is ready.
  bool handshake();
  pollfd watch() const;

  // Both return how many bytes moved, or 0 for now. A write that returned 0 must be repeated as it was.
  size_t read(std::span<char> buffer);
  size_t write(std::string_view bytes);

  int socket() const { return socket_.get(); }

 private:
  void throw_unless_blocked(int result) const;

  std::shared_ptr<SSL_CTX> context_;  // owns the key
  Descriptor socket_;
  std::unique_ptr<SSL, void (*)(SSL*)> ssl_;
};

}  // namespace cleave::comm
