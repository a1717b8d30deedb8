#include "support/fork_safety.hpp"

#include <pthread.h>

#include <memory>

namespace postlude {
namespace {

std::recursive_mutex setup;
std::mutex memo;
int depth = 0;

void before_fork() {
  setup.lock();
  memo.lock();
}

void in_parent() {
  memo.unlock();
  setup.unlock();
}

void in_child() {
  memo.unlock();
  // Only its owner can unlock a recursive mutex, and the forking thread has a new id in the child.
  std::construct_at(&setup);
  ++depth;
}

[[maybe_unused]] const int registered = pthread_atfork(before_fork, in_parent, in_child);

}  // namespace

std::recursive_mutex& setup_mutex() { return setup; }

std::mutex& memo_mutex() { return memo; }

int fork_depth() { return depth; }

}  // namespace postlude
