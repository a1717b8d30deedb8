#pragma once

#include <string>
#include <vector>

namespace postlude {

/// Queues a warning, unless this process has had the same one. Each front end shows them in its own way.
void warn_once(const std::string& message);
std::vector<std::string> take_warnings();

}  // namespace postlude
