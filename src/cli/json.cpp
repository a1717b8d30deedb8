#include "cli/json.hpp"

#include <cmath>

#include "support/text.hpp"
#include "support/unicode.hpp"

namespace postlude::cli {

Json::Json(std::string_view text) : text_("\"") {
  while (!text.empty()) {
    const std::string_view character = text.substr(0, first_character(text).bytes);
    if (character == "\n" || character == "\t") {
      text_ += character == "\n" ? "\\n" : "\\t";
    } else {
      text_ += (character == "\"" || character == "\\" ? "\\" : "") + printable(character);
    }
    text.remove_prefix(character.size());
  }
  text_ += '"';
}

Json::Json(double number) : text_(std::isfinite(number) ? real_to_string(number) : "null") {}

Json Json::object(const Members& members) {
  const auto spell = [](const auto& member) { return Json(member.first).text_ + ": " + member.second.text_; };
  Json json;
  json.text_ = text_of("{", join(members, ", ", spell), "}");
  return json;
}

}  // namespace postlude::cli
