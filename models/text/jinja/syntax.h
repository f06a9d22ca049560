// The syntax tree of a template.
#pragma once

#include <vector>

#include "models/text/jinja/value.h"

namespace tandem::jinja {

// Each comment gives the node's `value`, if it has one, and then its children. A child that is left out in
// the source is a constant that is undefined.
enum class Syntax {
  // Expressions.
  kConstant,     // the constant
  kVariable,     // name
  kList,         // ; items
  kTuple,        // ; items
  kDict,         // ; key, value, key, value, ...
  kAttribute,    // name; object
  kItem,         // ; object, key
  kSlice,        // ; object, start, stop, step
  kCall,         // ; function, arguments
  kFilter,       // name; input, arguments
  kTest,         // name; input, arguments
  kNamed,        // name; value. A keyword argument, or a macro's parameter and its default.
  kSpread,       // ; list or dictionary. An argument after * or **.
  kNot,          // ; operand
  kAnd,          // ; left, right
  kOr,           // ; left, right
  kOperator,     // symbol; one or two operands
  kComparison,   // ; first operand, then a kNamed with symbol and operand per link of the chain
  kConditional,  // ; condition, then, otherwise
  kCapture,      // ; body. Its value is what the body writes.
  kMacro,        // name; body, parameters

  // Statements.
  kBody,    // ; statements
  kScope,   // ; body, which gets variables of its own
  kOutput,  // ; expression
  kIf,      // ; condition, body, condition, body, ...
  kFor,     // ; target, sequence, condition, body, else body
  kSet,     // ; target, value. A target is a variable, an attribute, or a tuple of targets.
  kBreak,
  kContinue,
};

struct Node {
  Syntax syntax = Syntax::kConstant;
  int line = 0;
  int height = 1;
  Value value;
  std::vector<Node> children;

  // Adds a child, keeping the tree shallow enough for recursion.
  Node& Add(Node child) {
    if (child.height >= height) height = child.height + 1;
    CheckDepth(height, kMaxNesting);
    children.push_back(std::move(child));
    return *this;
  }
};

}  // namespace tandem::jinja
