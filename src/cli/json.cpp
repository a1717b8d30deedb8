#include "cli/json.hpp"

#include <cmath>
#include <iomanip>

#include "support/text.hpp"

namespace postlude::cli {

Json::Json(std::string_view text) : text_("\"") {
  for (const char byte : text) {
    if (byte == '\n') {
      text_ += "\\n";
    } else if (static_cast<unsigned char>(byte) < ' ') {
      text_ += text_of("\\u", std::hex, std::setfill('0'), std::setw(4), static_cast<int>(byte));
    } else {
      if (byte == '"' || byte == '\\') text_ += '\\';
      text_ += byte;
    }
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
