// Parses statements. Those that Jinja defines in terms of others (macro, call, filter, with, and the block
// form of set) become those others here, which keeps the evaluator small.
#include "models/text/jinja/parser.h"

#include <utility>

#include "models/text/jinja/expression_parser.h"

namespace tandem::jinja {
namespace {

class Parser : public ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  // Statements up to the name of a tag among `ends`, or to the end of the source if there are none.
  Node Statements(std::initializer_list<std::string_view> ends) {
    const Descent descent = Descend();
    Node body = Make(Syntax::kBody);
    while (Peek().type != Lexeme::kEnd) {
      if (Peek().type == Lexeme::kData) {
        body.Add(Output(Make(Syntax::kConstant, Take().value)));
      } else if (Accept("{{")) {
        body.Add(Output(Tuple()));
        Expect("}}");
      } else {
        Expect("{%");
        for (const std::string_view end : ends) {
          if (Sees(end)) return body;
        }
        body.Add(Statement(ends));
        Expect("%}");
      }
    }
    if (ends.size() > 0) Unexpected("'" + std::string(*ends.begin()) + "'");
    return body;
  }

 private:
  Node Output(Node expression) const { return Make(Syntax::kOutput, {}, std::move(expression)); }

  // The rest of the current tag, and the statements after it.
  Node Body(std::initializer_list<std::string_view> ends) {
    Accept(":");
    Expect("%}");
    return Statements(ends);
  }

  // A body that runs as a whole, so that `break` cannot leave it, and the name of its end tag.
  Node ClosedBody(std::string_view end) {
    const bool in_loop = std::exchange(in_loop_, false);
    Node body = Body({end});
    in_loop_ = in_loop;
    Take();
    return body;
  }

  Node Statement(std::initializer_list<std::string_view> ends) {
    if (Accept("if")) return If();
    if (Accept("for")) return For();
    if (Accept("set")) return Set();
    if (Accept("with")) return With();
    if (Accept("call")) return CallBlock();
    if (Accept("filter")) return Output(FilteredBlock("endfilter", /*has_filter=*/true));
    if (Accept("generation")) return Make(Syntax::kScope, {}, ClosedBody("endgeneration"));
    if (Accept("macro")) {
      const Value name = ExpectName();
      Node macro = Macro(name, Parameters(), "endmacro");
      return Make(Syntax::kSet, {}, Make(Syntax::kVariable, name), std::move(macro));
    }
    if (Sees("break") || Sees("continue")) {
      if (!in_loop_) Fail("'" + Peek().spelling + "' is outside a loop");
      return Make(Take().spelling == "break" ? Syntax::kBreak : Syntax::kContinue);
    }
    Unexpected(ends.size() == 0 ? "a supported tag"
                                : "a supported tag or '" + std::string(*ends.begin()) + "'");
  }

  Node If() {
    Node node = Make(Syntax::kIf);
    do {
      node.Add(Tuple(&ExpressionParser::Or));
      node.Add(Body({"endif", "elif", "else"}));
    } while (Accept("elif"));
    if (Accept("else")) node.Add(Make(Syntax::kConstant, Value::Bool(true))).Add(Body({"endif"}));
    Take();
    return node;
  }

  Node For() {
    Node node = Make(Syntax::kFor);
    node.Add(Target());
    Expect("in");
    node.Add(Tuple(&ExpressionParser::Or));
    node.Add(Accept("if") ? Expression() : Node());
    const bool in_loop = std::exchange(in_loop_, true);
    node.Add(Body({"endfor", "else"}));
    in_loop_ = in_loop;
    node.Add(Accept("else") ? Body({"endfor"}) : Make(Syntax::kBody));
    Take();
    return node;
  }

  Node Target() {
    Node target = Tuple(&ExpressionParser::Primary);
    CheckTarget(target);
    return Accept(".") ? Make(Syntax::kAttribute, ExpectName(), std::move(target)) : target;
  }

  static void CheckTarget(const Node& target) {
    if (target.syntax != Syntax::kVariable && target.syntax != Syntax::kTuple)
      Fail("only names can be assigned to");
    for (const Node& child : target.children) CheckTarget(child);
  }

  Node Set() {
    Node node = Make(Syntax::kSet);
    node.Add(Target());
    node.Add(Accept("=") ? Tuple() : FilteredBlock("endset", Accept("|")));
    return node;
  }

  // The filters come first in the source, but their input is the body.
  Node FilteredBlock(std::string_view end, bool has_filter) {
    std::vector<Node> filters;
    for (; has_filter; has_filter = Accept("|")) filters.push_back(Filter(Node()));
    Node node = Make(Syntax::kCapture, {}, ClosedBody(end));
    for (Node& filter : filters) {
      Node applied = Make(Syntax::kFilter, filter.value, std::move(node));
      for (size_t i = 1; i < filter.children.size(); ++i) applied.Add(std::move(filter.children[i]));
      node = std::move(applied);
    }
    return node;
  }

  // One assignment of tuples, so that every value is computed before any name is set.
  Node With() {
    Node targets = Make(Syntax::kTuple);
    Node values = Make(Syntax::kTuple);
    while (!Sees("%}")) {
      if (!targets.children.empty()) Expect(",");
      targets.Add(Target());
      Expect("=");
      values.Add(Expression());
    }
    Node set = Make(Syntax::kSet, {}, std::move(targets), std::move(values));
    Node body = Make(Syntax::kBody, {}, std::move(set), Body({"endwith"}));
    Take();
    return Make(Syntax::kScope, {}, std::move(body));
  }

  std::vector<Node> Parameters() {
    Expect("(");
    std::vector<Node> parameters;
    while (MoreItems(")", parameters.empty())) {
      const Value name = ExpectName();
      parameters.push_back(Make(Syntax::kNamed, name, Accept("=") ? Expression() : Node()));
    }
    return parameters;
  }

  Node Macro(const Value& name, std::vector<Node> parameters, std::string_view end) {
    Node macro = Make(Syntax::kMacro, name, ClosedBody(end));
    for (Node& parameter : parameters) macro.Add(std::move(parameter));
    return macro;
  }

  // The body is a macro that the call gets as its argument `caller`.
  Node CallBlock() {
    std::vector<Node> parameters = Sees("(") ? Parameters() : std::vector<Node>();
    Node call = Expression();
    if (call.syntax != Syntax::kCall) Fail("'call' needs a call of a macro");
    const Value name = Value::Utf8("caller");
    call.Add(Make(Syntax::kNamed, name, Macro(name, std::move(parameters), "endcall")));
    return Output(std::move(call));
  }

  bool in_loop_ = false;
};

}  // namespace

Node Parse(std::string_view source) {
  Parser parser(Lex(source));
  try {
    return parser.Statements({});
  } catch (Error& error) {
    error.line = parser.line();
    throw;
  }
}

}  // namespace tandem::jinja
