#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.hpp"
#include "postlude/value.hpp"

namespace postlude::language {

/// An augmented assignment as it was written, for errors.
struct Assignment {
  std::string_view name;
  std::string_view symbol;  // such as +=

  /// "write x = x + y instead of x += y"
  std::string advice() const;
};

/// A tensor as Python has it: an object that several names may stand for, in memory that views may share.
///
/// `x += y` changes the object, so every name for it sees the new value. Another view of the same elements would see
/// it too in Python. Here such a view becomes stale, and reading it is refused.
class Tensor {
 public:
  /// In memory of its own. `owner` says what that memory is if it outlasts the call, and is otherwise empty.
  Tensor(const Value& value, std::string owner);

  /// `value` as a view of this tensor, if it was made from it by layout operations alone.
  std::optional<Tensor> view(const Value& value) const;
  /// `value` as a view of elements that are known only at run time.
  Tensor unknown_view(const Value& value) const;

  /// Throws an UnsupportedError if it is stale.
  Value read();
  /// For taking its shape or a view, which read no elements.
  const Value& unread() const { return value_; }

  Sizes shape() const;

  /// As in PyTorch, the tensor keeps its dtype and shape.
  void write(const Value& value, const Assignment& assignment);
  bool is_written() const { return !memory_->writes.empty(); }
  const std::string& owner() const { return memory_->owner; }

 private:
  /// Which elements of the memory a tensor has, as if the memory were in row-major order.
  struct Layout {
    Sizes shape;
    Sizes strides;
    Size offset = 0;
    bool exact = true;     // if not, the tensor has some of these elements, in some order
    bool repeats = false;  // whether it has been expanded

    void apply(const ir::Node& node);
    bool may_overlap(const Layout& other) const;
  };
  struct Write {
    Layout layout;
    Assignment assignment;
  };
  struct Memory {
    std::string owner;
    std::vector<Write> writes{};
  };

  Value value_;
  Layout layout_;
  std::shared_ptr<Memory> memory_;
  std::size_t writes_seen_ = 0;  // how many of the memory's writes `value_` reflects
};

}  // namespace postlude::language
