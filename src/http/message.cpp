#include "http/message.h"

#include "base/log.h"
#include "http/json_writer.h"

namespace cleave::http {
namespace {

std::string_view error_type(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 429:
      return "rate_limit_error";
    default:
      return status < 500 ? "invalid_request_error" : "server_error";
  }
}

}  // namespace

std::optional<std::string_view> HttpRequest::header(std::string_view name) const {
  for (const auto& [key, value] : headers) {
    if (key == name) return value;
  }
  return std::nullopt;
}

HttpResponse error_response(const HttpError& error) {
  JsonWriter json;
  json.begin_object().key("error").begin_object();
  json.field("message", error.what()).field("type", error_type(error.status()));
  json.field("param", unless_empty(error.field())).field("code", unless_empty(error.code()));
  HttpResponse response{.status = error.status(), .body = json.end_object().end_object().take()};
  if (error.status() == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status() == 429 || error.status() == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

HttpResponse call_handler(const Handler& handler, const HttpRequest& request) {
  try {
    return handler(request);
  } catch (const HttpError& error) {
    return error_response(error);
  } catch (const InvalidRequest& error) {
    return error_response({400, error.what(), error.code(), error.field()});
  } catch (const Overloaded& error) {
    return error_response({429, error.what(), "overloaded"});
  } catch (const Unavailable& error) {
    return error_response({503, error.what(), "unavailable"});
  } catch (const std::exception& error) {
    log::error("{} {} failed: {}", request.method, request.path, error.what());
    return error_response({500, error.what()});
  }
}

}  // namespace cleave::http
