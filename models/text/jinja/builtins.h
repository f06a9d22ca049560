// What templates can use without defining it.
#pragma once

#include <deque>

#include "models/text/jinja/value.h"

namespace tandem::jinja {

// These fail if there is nothing by that name.
Value ApplyFilter(TextView name, const Value& input, const Arguments& arguments);
bool ApplyTest(TextView name, const Value& input, const Arguments& arguments);

// A method of a string, a list or a dictionary, or null. As in Transformers' sandbox, none changes its
// object.
Builtin FindMethod(const Value& self, TextView name);

// Calls a method that `self` has.
Value CallMethod(const Value& self, TextView name, const Arguments& arguments);

// A global function, or an undefined value.
Value FindGlobal(const Value& name);

// The variable `loop` on one pass over `items`.
Value MakeLoop(const Value& items, size_t index);

// The attributes of all namespaces. They can refer to each other in cycles, so values do not own them.
using NamespaceStore = std::deque<Dict, Metered<Dict>>;

// The function `namespace`.
Value MakeNamespaceFunction(NamespaceStore& store);

}  // namespace tandem::jinja
