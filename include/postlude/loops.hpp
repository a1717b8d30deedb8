#pragma once

// The loop IR, and the pass that turns its copy nests into descriptors. See docs/copy-pass.md.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "postlude/error.hpp"
#include "postlude/tensor.hpp"

namespace postlude::loops {

namespace detail {
struct ExpressionNode;
struct StatementNode;
struct ProgramNode;
}  // namespace detail

/// An immutable handle on a node of the IR, whose contents are not public.
template <class Node>
class Handle {
 public:
  explicit Handle(std::shared_ptr<const Node> node) : node_(std::move(node)) {}
  const Node* operator->() const { return node_.get(); }

 private:
  std::shared_ptr<const Node> node_;
};

using Number = std::variant<std::int64_t, double>;

struct Expression : Handle<detail::ExpressionNode> {
  using Handle::Handle;
  std::string str() const;
  /// Empty unless the expression is a constant.
  std::optional<Number> constant() const;
};

struct Statement : Handle<detail::StatementNode> {
  using Handle::Handle;
  std::string str() const;
};

/// What a call statement runs. Each argument is a number, or the name of a buffer.
using Function = std::function<void(const std::vector<std::variant<std::int64_t, double, std::string>>&)>;

struct Program : Handle<detail::ProgramNode> {
  using Handle::Handle;
  /// Text that `parse` reads back.
  std::string str() const;
  /// Interprets the program in place, on contiguous host buffers. Every access is bounds-checked.
  void run(const std::map<std::string, std::variant<TensorView, std::int64_t, double, Function>>& arguments) const;
};

struct Region {
  std::string buffer;
  DType dtype;
  Expression offset;
  std::vector<Expression> shape;
  std::vector<Expression> strides;
};

/// A strided, padded and possibly converting copy. Along each axis, the destination's extent is the source's plus
/// both pads.
struct Copy {
  Region source;
  Region destination;
  std::vector<Expression> pad_before;
  std::vector<Expression> pad_after;
  Expression pad_value;
};

struct Injection {
  Program program;
  std::vector<Copy> copies;           ///< The descriptors that were replaced.
  std::vector<std::string> declined;  ///< A sentence for each nest that was left as it was.
};

/// Returns the statement to put in a copy's place, or nothing to decline.
using Lower = std::function<std::optional<Statement>(const Copy&)>;

Program parse(std::string_view text);
Statement statement(std::string_view text);
Statement intrinsic(const Copy& copy, std::string_view name = "copy");

/// Replaces each nest under `pragma` that is a copy by what `lower` returns, which by default is `intrinsic(copy)`.
Injection inject_copies(const Program& program, std::string_view pragma = "copy", const Lower& lower = {});

}  // namespace postlude::loops
