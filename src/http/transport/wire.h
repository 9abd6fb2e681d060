#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "http/message.h"
#include "http/transport/limits.h"

// The syntax of HTTP/1.
namespace cleave::http {

// Reads one request.
class RequestParser {
 public:
  explicit RequestParser(const TransportLimits& limits);
  RequestParser(const RequestParser&) = delete;
  RequestParser& operator=(const RequestParser&) = delete;
  ~RequestParser();

  // Each removes what it has used from `input`, says whether its part is complete, and throws HttpError.
  bool read_head(std::string& input);
  bool read_body(std::string& input);

  // Once the head is read:
  HttpRequest head() const;
  bool is_http11() const;
  bool keep_alive() const;
  bool expects_continue() const;
  bool done() const;
  std::string& body();

 private:
  struct State;

  size_t consume(std::string_view input);

  const TransportLimits& limits_;
  std::unique_ptr<State> state_;
  size_t head_bytes_ = 0;
};

std::string response_head(int status, const Headers& headers);

// In the chunked coding.
std::string chunk(std::string_view bytes, bool last);

}  // namespace cleave::http
