#include "models/text/jinja/expression_parser.h"

#include <algorithm>
#include <array>

namespace tandem::jinja {
namespace {

// From the loosest to the tightest. Unlike Python's, Jinja's ** groups to the left.
constexpr std::array<std::array<std::string_view, 4>, 4> kBinaryLevels = {
    {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};

template <typename Spellings = std::initializer_list<std::string_view>>
bool IsOneOf(const Lexeme& lexeme, const Spellings& spellings) {
  return !lexeme.spelling.empty() &&
         std::find(spellings.begin(), spellings.end(), lexeme.spelling) != spellings.end();
}

}  // namespace

const Lexeme& ExpressionParser::Peek(size_t ahead) const {
  return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)];
}

const Lexeme& ExpressionParser::Take() {
  const Lexeme& lexeme = Peek();
  ++at_;
  return lexeme;
}

bool ExpressionParser::Accept(std::string_view spelling) {
  if (!Sees(spelling)) return false;
  Take();
  return true;
}

void ExpressionParser::Expect(std::string_view spelling) {
  if (!Accept(spelling)) Unexpected("'" + std::string(spelling) + "'");
}

Value ExpressionParser::ExpectName() {
  if (Peek().type != Lexeme::kName) Unexpected("a name");
  return Value::Utf8(Take().spelling);
}

void ExpressionParser::Unexpected(const std::string& wanted) const {
  std::string found = "'" + Peek().spelling + "'";
  if (Peek().spelling.empty()) found = Peek().type == Lexeme::kEnd ? "the end" : Peek().value.TypeName();
  Fail("expected " + wanted + ", but found " + found);
}

bool ExpressionParser::MoreItems(std::string_view closing, bool is_first) {
  if (!is_first && !Sees(closing) && !Accept(",")) Unexpected("',' or '" + std::string(closing) + "'");
  return !Accept(closing);
}

Node ExpressionParser::Tuple(Rule item) {
  Node first = (this->*item)();
  if (!Sees(",")) return first;
  Node tuple = Make(Syntax::kTuple, {}, std::move(first));
  while (Accept(",") && !IsOneOf(Peek(), {")", "}}", "%}"})) tuple.Add((this->*item)());
  return tuple;
}

Node ExpressionParser::Expression() {
  const Descent descent = Descend();
  Node node = Or();
  while (Accept("if")) {
    Node condition = Or();
    Node otherwise = Accept("else") ? Expression() : Node();
    node = Make(Syntax::kConditional, {}, std::move(condition), std::move(node), std::move(otherwise));
  }
  return node;
}

Node ExpressionParser::Or() {
  Node node = And();
  while (Accept("or")) node = Make(Syntax::kOr, {}, std::move(node), And());
  return node;
}

Node ExpressionParser::And() {
  Node node = Not();
  while (Accept("and")) node = Make(Syntax::kAnd, {}, std::move(node), Not());
  return node;
}

Node ExpressionParser::Not() {
  if (!Accept("not")) return Comparison();
  const Descent descent = Descend();
  return Make(Syntax::kNot, {}, Not());
}

Node ExpressionParser::Comparison() {
  const auto sees_link = [this] {
    return IsOneOf(Peek(), {"==", "!=", "<", "<=", ">", ">=", "in"}) || (Sees("not") && Sees("in", 1));
  };
  Node first = Binary(0);
  if (!sees_link()) return first;
  Node chain = Make(Syntax::kComparison, {}, std::move(first));
  while (sees_link()) {
    const std::string prefix = Accept("not") ? "not " : "";
    const Value symbol = Value::Utf8(prefix + Take().spelling);
    chain.Add(Make(Syntax::kNamed, symbol, Binary(0)));
  }
  return chain;
}

Node ExpressionParser::Binary(size_t level) {
  if (level == kBinaryLevels.size()) return FiltersAndTests(Unary());
  Node node = Binary(level + 1);
  while (IsOneOf(Peek(), kBinaryLevels[level])) {
    const Value symbol = Value::Utf8(Take().spelling);
    node = Make(Syntax::kOperator, symbol, std::move(node), Binary(level + 1));
  }
  return node;
}

Node ExpressionParser::Unary() {
  if (!Sees("-") && !Sees("+")) return Postfix(Primary());
  const Descent descent = Descend();
  const Value symbol = Value::Utf8(Take().spelling);
  return Make(Syntax::kOperator, symbol, Unary());
}

Node ExpressionParser::Primary() {
  if (Accept("true") || Accept("True")) return Make(Syntax::kConstant, Value::Bool(true));
  if (Accept("false") || Accept("False")) return Make(Syntax::kConstant, Value::Bool(false));
  if (Accept("none") || Accept("None")) return Make(Syntax::kConstant, Value::None());
  if (Peek().type == Lexeme::kName) return Make(Syntax::kVariable, ExpectName());
  if (Peek().type != Lexeme::kLiteral) return Brackets();
  if (!Peek().value.is(Kind::kText)) return Make(Syntax::kConstant, Take().value);
  Text text;
  while (Peek().type == Lexeme::kLiteral && Peek().value.is(Kind::kText)) text += Take().value.text();
  return Make(Syntax::kConstant, Value(std::move(text)));
}

Node ExpressionParser::Brackets() {
  if (Accept("(")) {
    Node node = Sees(")") ? Make(Syntax::kTuple) : Tuple();
    Expect(")");
    return node;
  }
  if (Accept("[")) {
    Node list = Make(Syntax::kList);
    while (MoreItems("]", list.children.empty())) list.Add(Expression());
    return list;
  }
  if (!Accept("{")) Unexpected("an expression");
  Node dict = Make(Syntax::kDict);
  while (MoreItems("}", dict.children.empty())) {
    dict.Add(Expression());
    Expect(":");
    dict.Add(Expression());
  }
  return dict;
}

Node ExpressionParser::Postfix(Node node) {
  while (true) {
    if (Accept(".")) {
      node = Peek().value.is(Kind::kInt) ? Make(Syntax::kItem, {}, std::move(node), Primary())
                                         : Make(Syntax::kAttribute, ExpectName(), std::move(node));
    } else if (Accept("[")) {
      node = Subscript(std::move(node));
    } else if (Sees("(")) {
      node = WithArguments(Make(Syntax::kCall, {}, std::move(node)));
    } else {
      return node;
    }
  }
}

Node ExpressionParser::Subscript(Node object) {
  Node node = Make(Syntax::kItem, {}, std::move(object), Sees(":") ? Node() : Expression());
  if (Sees(":")) {
    node.syntax = Syntax::kSlice;
    for (int i = 0; i < 2; ++i) node.Add(Accept(":") && !Sees(":") && !Sees("]") ? Expression() : Node());
  }
  Expect("]");
  return node;
}

Node ExpressionParser::FiltersAndTests(Node node) {
  while (true) {
    if (Accept("|")) {
      node = Filter(std::move(node));
    } else if (Accept("is")) {
      node = Accept("not") ? Make(Syntax::kNot, {}, Test(std::move(node))) : Test(std::move(node));
    } else {
      return node;
    }
  }
}

Node ExpressionParser::Filter(Node input) {
  return WithArguments(Make(Syntax::kFilter, ExpectName(), std::move(input)));
}

Node ExpressionParser::Test(Node input) {
  Node test = Make(Syntax::kTest, ExpectName(), std::move(input));
  // One argument needs no parentheses, as in `n is divisibleby 3`.
  if (Peek().type == Lexeme::kLiteral || IsOneOf(Peek(), {"[", "{"}) ||
      (Peek().type == Lexeme::kName && !IsOneOf(Peek(), {"else", "or", "and", "if"}))) {
    test.Add(Postfix(Primary()));
    return test;
  }
  return WithArguments(std::move(test));
}

Node ExpressionParser::WithArguments(Node call) {
  if (!Accept("(")) return call;
  while (MoreItems(")", call.children.size() == 1)) {
    if (Accept("*") || Accept("**")) {
      call.Add(Make(Syntax::kSpread, {}, Expression()));
    } else if (Sees("=", 1)) {
      const Value name = ExpectName();
      Take();
      call.Add(Make(Syntax::kNamed, name, Expression()));
    } else {
      call.Add(Expression());
    }
  }
  return call;
}

}  // namespace tandem::jinja
