#include "http/json_writer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json.h"

namespace cleave::http {
namespace {

// Printable ASCII that needs no escape, as every key and most tokens are.
bool is_plain(std::string_view text) {
  return std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; });
}

std::string quote(std::string_view text, Json::error_handler_t on_bad_utf8) {
  return Json(text).dump(-1, ' ', false, on_bad_utf8);
}

}  // namespace

JsonWriter& JsonWriter::key(std::string_view name) {
  value(name).text_ += ':';
  after_value_ = false;
  return *this;
}

JsonWriter& JsonWriter::value(std::string_view text) {
  if (!is_plain(text)) return raw(quote(text, Json::error_handler_t::replace));
  raw("\"").text_.append(text) += '"';
  return *this;
}

JsonWriter& JsonWriter::value(std::span<const TokenId> tokens) {
  begin_array();
  for (const TokenId token : tokens) value(token);
  return end_array();
}

JsonWriter& JsonWriter::bytes(std::string_view text) {
  begin_array();
  for (const unsigned char byte : text) value(int{byte});
  return end_array();
}

JsonWriter& JsonWriter::raw(std::string_view json) {
  if (after_value_) text_ += ',';
  text_ += json;
  after_value_ = true;
  return *this;
}

JsonWriter& JsonWriter::open(char bracket) {
  raw({&bracket, 1}).after_value_ = false;
  return *this;
}

JsonWriter& JsonWriter::close(char bracket) {
  text_ += bracket;
  after_value_ = true;
  return *this;
}

bool is_utf8(std::string_view bytes) {
  return is_plain(bytes) ||
         quote(bytes, Json::error_handler_t::replace) == quote(bytes, Json::error_handler_t::ignore);
}

}  // namespace cleave::http
