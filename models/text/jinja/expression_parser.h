// Parses Jinja's expressions by recursive descent. The statement parser builds on it.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "models/text/jinja/lexer.h"
#include "models/text/jinja/syntax.h"

namespace tandem::jinja {

class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Lexeme> lexemes) : lexemes_(std::move(lexemes)) {}

  int line() const { return Peek().line; }

 protected:
  using Rule = Node (ExpressionParser::*)();

  const Lexeme& Peek(size_t ahead = 0) const;
  const Lexeme& Take();
  bool Sees(std::string_view spelling, size_t ahead = 0) const { return Peek(ahead).spelling == spelling; }
  bool Accept(std::string_view spelling);
  void Expect(std::string_view spelling);
  Value ExpectName();
  [[noreturn]] void Unexpected(const std::string& wanted) const;

  // After an opening bracket or an item: whether another item comes before `closing`, which this takes.
  bool MoreItems(std::string_view closing, bool is_first);

  template <typename... Children>
  Node Make(Syntax syntax, const Value& value = Value(), Children&&... children) const {
    Node node{syntax, line(), 1, value, {}};
    (node.Add(std::forward<Children>(children)), ...);
    return node;
  }

  // One `item`, or a tuple of them if there is a comma.
  Node Tuple(Rule item = &ExpressionParser::Expression);
  Node Expression();
  // The name of a filter and its arguments.
  Node Filter(Node input);

  Descent Descend() { return {depth_, kMaxNesting}; }

 public:
  // Rules that statements name as Tuple's `item`.
  Node Or();  // An expression without `if`.
  Node Primary();

 private:
  Node And();
  Node Not();
  Node Comparison();
  Node Binary(size_t level);
  Node Unary();
  Node Postfix(Node node);
  Node Subscript(Node object);
  Node FiltersAndTests(Node node);
  Node Test(Node input);
  Node Brackets();
  // If a parenthesis opens here, adds the arguments in it to `call`.
  Node WithArguments(Node call);

  std::vector<Lexeme> lexemes_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace tandem::jinja
