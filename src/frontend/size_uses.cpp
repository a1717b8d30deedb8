#include "frontend/size_uses.hpp"

#include <utility>

namespace postlude::frontend {
namespace {

thread_local SizeUses* innermost = nullptr;

}  // namespace

SizeUses::SizeUses() : outer_(std::exchange(innermost, this)) {}

SizeUses::~SizeUses() { innermost = outer_; }

void SizeUses::note_shape(const Shape& shape) {
  if (innermost != nullptr) innermost->shapes.push_back(shape);
}

void SizeUses::note_operand(double number) {
  if (innermost != nullptr) innermost->operands.push_back(number);
}

}  // namespace postlude::frontend
