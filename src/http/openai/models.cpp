#include <ctime>

#include "http/api.h"
#include "http/json_writer.h"

namespace cleave::http {
namespace {

const std::time_t kStarted = std::time(nullptr);

JsonWriter& write_model(JsonWriter& json, const Api& api) {
  json.begin_object().field("id", api.model_name).field("object", "model").field("created", kStarted);
  json.field("owned_by", "cleave").field("root", api.model_source);
  return json.field("max_model_len", api.engine.info().max_model_len).end_object();
}

}  // namespace

HttpResponse list_models(const Api& api, const HttpRequest& /*request*/) {
  JsonWriter json;
  json.begin_object().field("object", "list").key("data").begin_array();
  return {.body = write_model(json, api).end_array().end_object().take()};
}

// As in a request's `model`, any name selects the served one.
HttpResponse retrieve_model(const Api& api, const HttpRequest& /*request*/) {
  JsonWriter json;
  return {.body = write_model(json, api).take()};
}

}  // namespace cleave::http
