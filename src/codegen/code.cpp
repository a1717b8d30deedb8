#include "codegen/code.hpp"

#include "codegen/embedded.hpp"
#include "support/invariant.hpp"

namespace postlude::codegen {
namespace {

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

}  // namespace

std::string fill_texts(std::string_view pattern, const std::vector<std::string>& texts) {
  std::string filled;
  for (const std::string& text : texts) {
    const std::size_t mark = pattern.find('$');
    expect(mark != std::string_view::npos, "a pattern has a place for each argument");
    filled.append(pattern.substr(0, mark)).append(text);
    pattern.remove_prefix(mark + 1);
  }
  expect(pattern.find('$') == std::string_view::npos, "a pattern has an argument for each place");
  return filled.append(pattern);
}

void Code::close(std::string_view after_brace) {
  --depth_;
  append(text_of("}", after_brace));
}

void Code::close_to(int depth) {
  while (depth_ > depth) close();
}

void Code::append(std::string_view lines) {
  do {
    const std::string_view line = take_line(lines);
    text_.append(line.empty() ? 0 : 2 * depth_, ' ').append(line).push_back('\n');
  } while (!lines.empty());
}

void Code::include(std::string_view path) {
  if (!included_.insert(path).second) return;
  constexpr std::string_view kDirective = "#include \"";
  for (std::string_view text = embedded_header(path); !text.empty();) {
    const std::string_view line = take_line(text);
    if (line.starts_with(kDirective)) {
      include(line.substr(kDirective.size(), line.size() - kDirective.size() - 1));
    } else if (line != "#pragma once") {
      append(line);
    }
  }
}

}  // namespace postlude::codegen
