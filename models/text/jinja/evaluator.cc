#include "models/text/jinja/evaluator.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "models/text/jinja/builtins.h"
#include "models/text/jinja/operators.h"
#include "models/text/jinja/print.h"

namespace tandem::jinja {
namespace {

// Each pass of a loop and each call of a macro has one, so what they set is gone afterwards.
struct Scope {
  std::shared_ptr<Scope> outer;
  Dict variables;
};
using ScopePtr = std::shared_ptr<Scope>;

ScopePtr Inside(const ScopePtr& outer) { return MakeMetered<Scope>(Scope{outer, {}}); }

enum class Flow { kNext, kBreak, kContinue };

bool Mentions(const Node& node, const Value& variable) {
  Budget::Spend();
  return (node.syntax == Syntax::kVariable && node.value == variable) ||
         std::any_of(node.children.begin(), node.children.end(),
                     [&](const Node& child) { return Mentions(child, variable); });
}

class Evaluator {
 public:
  Text Run(const Node& body, const Dict& variables) {
    const ScopePtr globals = Inside(nullptr);
    globals->variables = variables;
    globals->variables.emplace_back(Value::Utf8("namespace"), MakeNamespaceFunction(namespaces_));
    try {
      return Capture(body, globals);
    } catch (Error& error) {
      error.line = line_;
      throw;
    }
  }

 private:
  class Macro final : public Object {
   public:
    Macro(Evaluator& evaluator, const Node& node, const ScopePtr& home)
        : evaluator_(evaluator), node_(node), home_(home) {}

    bool IsCallable() const override { return true; }
    Value Call(const Arguments& arguments) override {
      const ScopePtr home = home_.lock();
      if (!home) Fail("a macro is called after the block that defined it has ended");
      return evaluator_.CallMacro(node_, arguments, Inside(home));
    }

   private:
    Evaluator& evaluator_;
    const Node& node_;
    std::weak_ptr<Scope> home_;  // Weak, because that scope owns the macro.
  };

  // Accounts for visiting `node`.
  Descent Enter(const Node& node) {
    if (node.line > 0) line_ = node.line;
    Budget::Spend();
    return {depth_, kMaxEvaluationDepth};
  }

  Text Capture(const Node& body, const ScopePtr& scope) {
    Text out;
    Execute(body, scope, out);
    return out;
  }

  Flow Execute(const Node& node, const ScopePtr& scope, Text& out) {
    const Descent descent = Enter(node);
    const std::vector<Node>& child = node.children;
    switch (node.syntax) {
      case Syntax::kBody:
        for (const Node& statement : child) {
          if (const Flow flow = Execute(statement, scope, out); flow != Flow::kNext) return flow;
        }
        return Flow::kNext;
      case Syntax::kScope:
        return Execute(child[0], Inside(scope), out);
      case Syntax::kOutput:
        AppendStr(Compute(child[0], scope), out);
        if (out.size() > kMaxOutputCharacters) {
          Fail("the output is over the limit of " + std::to_string(kMaxOutputCharacters) + " characters");
        }
        return Flow::kNext;
      case Syntax::kIf:
        for (size_t i = 0; i < child.size(); i += 2) {
          if (Compute(child[i], scope).IsTrue()) return Execute(child[i + 1], scope, out);
        }
        return Flow::kNext;
      case Syntax::kFor:
        return For(node, scope, out);
      case Syntax::kSet:
        Assign(child[0], Compute(child[1], scope), scope);
        return Flow::kNext;
      case Syntax::kBreak:
        return Flow::kBreak;
      case Syntax::kContinue:
        return Flow::kContinue;
      default:
        Fail("an expression stands where a statement should");
    }
  }

  Flow For(const Node& node, const ScopePtr& scope, Text& out) {
    const Node& target = node.children[0];
    const Node& condition = node.children[2];
    Value elements = Compute(node.children[1], scope).Elements();
    if (condition.syntax != Syntax::kConstant || condition.value.defined()) {
      List kept;
      for (const Value& element : elements.items()) {
        const ScopePtr pass = Inside(scope);
        Assign(target, element, pass);
        if (Compute(condition, pass).IsTrue()) kept.push_back(element);
      }
      elements = Value(std::move(kept));
    }
    bool finished_a_pass = false;  // Jinja runs `else` also if every pass was cut short.
    for (size_t i = 0; i < elements.Length(); ++i) {
      const ScopePtr pass = Inside(scope);
      pass->variables.emplace_back(loop_name_, MakeLoop(elements, i));
      Assign(target, elements.items()[i], pass);
      const Flow flow = Execute(node.children[3], pass, out);
      if (flow == Flow::kBreak) break;
      finished_a_pass |= flow == Flow::kNext;
    }
    return finished_a_pass ? Flow::kNext : Execute(node.children[4], Inside(scope), out);
  }

  void Assign(const Node& target, const Value& value, const ScopePtr& scope) {
    if (target.syntax == Syntax::kVariable) {
      Put(scope->variables, target.value, value);
    } else if (target.syntax == Syntax::kAttribute) {
      Compute(target.children[0], scope).object().SetAttribute(target.value, value);
    } else {
      const Value elements = value.Elements();
      if (elements.Length() != target.children.size()) {
        Fail("cannot unpack " + std::to_string(elements.Length()) + " values into " +
             std::to_string(target.children.size()) + " names");
      }
      for (size_t i = 0; i < elements.Length(); ++i) Assign(target.children[i], elements.items()[i], scope);
    }
  }

  Value Compute(const Node& node, const ScopePtr& scope) {
    const Descent descent = Enter(node);
    const auto operand = [&](size_t index) { return Compute(node.children[index], scope); };
    switch (node.syntax) {
      case Syntax::kConstant:
        return node.value;
      case Syntax::kVariable:
        return LookUp(node.value, *scope);
      case Syntax::kAttribute:
        return GetAttribute(operand(0), node.value);
      case Syntax::kNot:
        return Value::Bool(!operand(0).IsTrue());
      case Syntax::kAnd:
      case Syntax::kOr: {
        Value left = operand(0);
        return left.IsTrue() == (node.syntax == Syntax::kOr) ? left : operand(1);
      }
      case Syntax::kConditional:
        return operand(operand(0).IsTrue() ? 1 : 2);
      case Syntax::kComparison:
        return Value::Bool(CompareChain(node, scope));
      case Syntax::kCall:
      case Syntax::kFilter:
      case Syntax::kTest:
        return Call(node, scope);
      case Syntax::kCapture:
        return Value(Capture(node.children[0], Inside(scope)));
      case Syntax::kMacro:
        return Value(MakeMetered<Macro>(*this, node, scope));
      default: {
        List operands;
        operands.reserve(node.children.size());
        for (const Node& child : node.children) operands.push_back(Compute(child, scope));
        return Combine(node, std::move(operands));
      }
    }
  }

  // The expressions that always compute all their operands, from left to right.
  static Value Combine(const Node& node, List operands) {
    switch (node.syntax) {
      case Syntax::kList:
        return Value(std::move(operands));
      case Syntax::kTuple:
        return Value(std::move(operands), Kind::kTuple);
      case Syntax::kDict: {
        Dict entries;
        for (size_t i = 0; i < operands.size(); i += 2) Put(entries, operands[i], operands[i + 1]);
        return Value(std::move(entries));
      }
      case Syntax::kItem:
        return GetItem(operands[0], operands[1]);
      case Syntax::kSlice:
        return Slice(operands[0], operands[1], operands[2], operands[3]);
      case Syntax::kOperator:
        if (operands.size() == 2) return Calculate(node.value.text(), operands[0], operands[1]);
        if (!operands[0].is_number()) operands[0].Mismatch("a number");
        return Calculate(U"*", operands[0], Value::Int(node.value.text() == U"-" ? -1 : 1));
      default:
        Fail("a statement stands where an expression should");
    }
  }

  static Value LookUp(const Value& name, const Scope& innermost) {
    const TextView wanted = name.text();
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->outer.get()) {
      Budget::Spend(scope->variables.size() / 8);
      for (const auto& [key, value] : scope->variables) {
        if (wanted == key.text()) return value;
      }
    }
    return FindGlobal(name);
  }

  bool CompareChain(const Node& node, const ScopePtr& scope) {
    Value left = Compute(node.children[0], scope);
    for (size_t i = 1; i < node.children.size(); ++i) {
      const Node& link = node.children[i];
      Value right = Compute(link.children[0], scope);
      if (!Compare(link.value.text(), left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  Value Call(const Node& node, const ScopePtr& scope) {
    const Value subject = Compute(node.children[0], scope);
    Arguments arguments;
    for (size_t i = 1; i < node.children.size(); ++i) {
      const Node& argument = node.children[i];
      if (argument.syntax == Syntax::kNamed) {
        Put(arguments.named, argument.value, Compute(argument.children[0], scope));
      } else if (argument.syntax != Syntax::kSpread) {
        arguments.positional.push_back(Compute(argument, scope));
      } else if (const Value spread = Compute(argument.children[0], scope); spread.is(Kind::kDict)) {
        for (const auto& [name, value] : spread.entries()) Put(arguments.named, name, value);
      } else {
        arguments.positional.insert(arguments.positional.end(), spread.items().begin(), spread.items().end());
      }
    }
    if (node.syntax == Syntax::kFilter) return ApplyFilter(node.value.text(), subject, arguments);
    if (node.syntax == Syntax::kTest) return Value::Bool(ApplyTest(node.value.text(), subject, arguments));
    return subject.object().Call(arguments);
  }

  Value CallMacro(const Node& macro, const Arguments& arguments, const ScopePtr& scope) {
    const Node& body = macro.children[0];
    Dict named = arguments.named;
    auto positional = arguments.positional.begin();
    const auto bind_named = [&](const Value& name) {
      const auto given =
          std::find_if(named.begin(), named.end(), [&](const auto& e) { return e.first == name; });
      if (given == named.end()) return false;
      Put(scope->variables, name, given->second);
      named.erase(given);
      return true;
    };
    for (size_t i = 1; i < macro.children.size(); ++i) {
      const Node& parameter = macro.children[i];
      if (positional != arguments.positional.end()) {
        Put(scope->variables, parameter.value, *positional++);
      } else if (!bind_named(parameter.value)) {
        Put(scope->variables, parameter.value, Compute(parameter.children[0], scope));
      }
    }
    bind_named(caller_name_);

    // A macro takes further arguments only if its body uses them.
    const auto bind_rest = [&](const Value& name, const Value& rest) {
      if (rest.IsTrue() && !Mentions(body, name)) {
        Fail("the macro '" + ToUtf8(macro.value.text()) + "' got an argument that it does not take");
      }
      scope->variables.emplace_back(name, rest);
    };
    bind_rest(varargs_name_, Value(List(positional, arguments.positional.end()), Kind::kTuple));
    bind_rest(kwargs_name_, Value(std::move(named)));
    return Value(Capture(body, scope));
  }

  const Value loop_name_ = Value::Utf8("loop");
  const Value caller_name_ = Value::Utf8("caller");
  const Value varargs_name_ = Value::Utf8("varargs");
  const Value kwargs_name_ = Value::Utf8("kwargs");
  NamespaceStore namespaces_;
  int depth_ = 0;
  int line_ = 0;  // Of the node entered last, for errors.
};

}  // namespace

Text Evaluate(const Node& body, const Dict& variables) { return Evaluator().Run(body, variables); }

}  // namespace tandem::jinja
