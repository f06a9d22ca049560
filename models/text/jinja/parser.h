#pragma once

#include <string_view>

#include "models/text/jinja/syntax.h"

namespace tandem::jinja {

// The template's statements, as a kBody.
Node Parse(std::string_view source);

}  // namespace tandem::jinja
