#include "support/warnings.hpp"

#include <mutex>
#include <set>
#include <utility>

#include "support/fork_safety.hpp"

namespace postlude {
namespace {

std::set<std::string> seen;
std::vector<std::string> queued;

}  // namespace

void warn_once(const std::string& message) {
  const std::lock_guard lock(setup_mutex());
  if (seen.insert(message).second) queued.push_back(message);
}

std::vector<std::string> take_warnings() {
  const std::lock_guard lock(setup_mutex());
  return std::exchange(queued, {});
}

}  // namespace postlude
