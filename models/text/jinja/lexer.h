// Cuts a template's source into lexemes, and applies the white space rules: the `-` and `+` modifiers, and
// trim_blocks and lstrip_blocks, which Transformers turns on.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "models/text/jinja/value.h"

namespace tandem::jinja {

struct Lexeme {
  // Symbols are operators, brackets, and the delimiters {{ }} {% %} without their modifiers.
  enum Type { kData, kName, kSymbol, kLiteral, kEnd };

  Type type;
  int line;
  std::string spelling;  // Of a name or a symbol.
  Value value;           // Of data or a literal.
};

// The last lexeme is kEnd.
std::vector<Lexeme> Lex(std::string_view source);

}  // namespace tandem::jinja
