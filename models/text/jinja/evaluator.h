#pragma once

#include "models/text/jinja/syntax.h"

namespace tandem::jinja {

// What the template writes, given a dictionary of its variables.
Text Evaluate(const Node& body, const Dict& variables);

}  // namespace tandem::jinja
