#pragma once

#include <string>

#include "http/field.h"

namespace cleave::http {

// Call last, for the fields that the route did not read: refuses those that would change the answer,
// and logs those that are unknown.
void check_other_fields(Body& body);

// Logs a warning the first time only, since clients repeat themselves.
void warn_once(const std::string& message);

}  // namespace cleave::http
