#include "frontend/size_uses.hpp"

#include <utility>

namespace postlude::frontend {
namespace {

thread_local SizeUses* innermost_uses = nullptr;

}  // namespace

SizeUses::SizeUses() : outer_(std::exchange(innermost_uses, this)) {}

SizeUses::~SizeUses() { innermost_uses = outer_; }

void SizeUses::note_shape(const Shape& shape) {
  if (innermost_uses != nullptr) innermost_uses->shapes.push_back(shape);
}

void SizeUses::note_operand(double number) {
  if (innermost_uses != nullptr) innermost_uses->operands.push_back(number);
}

}  // namespace postlude::frontend
