#include "comm/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "comm/channel.h"
#include "comm/crypto.h"

namespace cleave::comm {
namespace {

constexpr std::string_view kIdentity = "cleave";

unsigned copy_key(SSL* ssl, uint8_t* key, unsigned room) {
  const auto& ours = *static_cast<const Digest*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl)));
  if (room < ours.size()) return 0;
  std::ranges::copy(ours, key);
  return ours.size();
}

unsigned offer_key(SSL* ssl, const char*, char* identity, unsigned identity_room, uint8_t* key,
                   unsigned room) {
  identity[kIdentity.copy(identity, identity_room - 1)] = '\0';
  return copy_key(ssl, key, room);
}

unsigned find_key(SSL* ssl, const char* identity, uint8_t* key, unsigned room) {
  return identity != nullptr && identity == kIdentity ? copy_key(ssl, key, room) : 0;
}

// OpenSSL's own writer raises SIGPIPE. This one also hides a lost connection, which reading then finds, so
// that the peer's last words are still read.
int write_quietly(BIO* writer, const char* bytes, int count) {
  BIO_clear_retry_flags(writer);
  const int socket = BIO_get_fd(static_cast<BIO*>(BIO_get_data(writer)), nullptr);
  const ssize_t sent = send(socket, bytes, count, MSG_NOSIGNAL);
  if (sent >= 0) return static_cast<int>(sent);
  if (errno == EAGAIN) {
    BIO_set_retry_write(writer);
    return -1;
  }
  shutdown(socket, SHUT_RDWR);
  return count;
}

const BIO_METHOD* quiet_writer() {
  static const BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "quiet socket");
    BIO_meth_set_write(made, write_quietly);
    BIO_meth_set_ctrl(made, [](BIO*, int command, long, void*) -> long { return command == BIO_CTRL_FLUSH; });
    return made;
  }();
  return method;
}

}  // namespace

TlsContext::TlsContext(Side side, const std::string& secret) {
  if (secret.size() < kMinSecretBytes) {
    fail("the secret is too short: it has {} bytes, and needs at least {}", secret.size(), kMinSecretBytes);
  }
  auto key = std::make_shared<Digest>(keyed_digest(secret, "cleave control plane 1"));
  SSL_CTX* context = SSL_CTX_new(side == Side::client ? TLS_client_method() : TLS_server_method());
  if (context == nullptr) fail("OpenSSL cannot set up TLS");
  context_.reset(context, [key](SSL_CTX* done) { SSL_CTX_free(done); });

  SSL_CTX_set_app_data(context, key.get());
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  // The key callbacks tie the key to SHA-256.
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256");
  SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX);
  // Frames carry their length, so a cut connection cannot pass for a whole one.
  SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context, 0);
  if (side == Side::client) {
    SSL_CTX_set_psk_client_callback(context, offer_key);
    // No authority is trusted, so a server that shows a certificate instead of the key is refused.
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  } else {
    SSL_CTX_set_psk_server_callback(context, find_key);
  }
}

TlsSession::TlsSession(const TlsContext& context, Descriptor socket)
    : context_(context.context_), socket_(std::move(socket)), ssl_(SSL_new(context_.get()), SSL_free) {
  if (!ssl_) throw std::bad_alloc();
  BIO* reader = BIO_new_socket(socket_.get(), BIO_NOCLOSE);
  BIO* writer = BIO_new(quiet_writer());
  SSL_set_bio(ssl_.get(), reader, writer);
  if (reader == nullptr || writer == nullptr) throw std::bad_alloc();
  BIO_set_data(writer, reader);
  (SSL_is_server(ssl_.get()) ? SSL_set_accept_state : SSL_set_connect_state)(ssl_.get());
}

bool TlsSession::handshake() {
  ERR_clear_error();
  const int result = SSL_do_handshake(ssl_.get());
  if (result != 1) throw_unless_blocked(result);
  return result == 1;
}

pollfd TlsSession::watch() const {
  return {socket(), static_cast<short>(SSL_want_write(ssl_.get()) ? POLLOUT : POLLIN), 0};
}

size_t TlsSession::read(std::span<char> buffer) {
  ERR_clear_error();
  size_t moved = 0;
  if (SSL_read_ex(ssl_.get(), buffer.data(), buffer.size(), &moved) != 1) throw_unless_blocked(0);
  return moved;
}

size_t TlsSession::write(std::string_view bytes) {
  ERR_clear_error();
  size_t moved = 0;
  if (SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &moved) != 1) throw_unless_blocked(0);
  return moved;
}

void TlsSession::throw_unless_blocked(int result) const {
  const int kind = SSL_get_error(ssl_.get(), result);
  if (kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE) return;
  if (kind == SSL_ERROR_SYSCALL && errno != 0)
    throw Unavailable("the connection was lost: " + system_reason());
  if (kind != SSL_ERROR_SSL) throw Unavailable("the other end closed the connection");

  const unsigned long error = ERR_get_error();
  ERR_clear_error();
  switch (ERR_GET_REASON(error)) {
    case SSL_R_BINDER_DOES_NOT_VERIFY:
    // Which of these two a server answers that with depends on its version of OpenSSL.
    case SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER:
    case SSL_R_TLSV1_ALERT_DECRYPT_ERROR:
      throw WrongSecret();
    default:
      const char* reason = ERR_reason_error_string(error);
      fail("TLS failed: {}", reason != nullptr ? reason : "no reason given");
  }
}

}  // namespace cleave::comm
