#pragma once

#include <concepts>
#include <string>
#include <vector>

namespace postlude::cli {

/// A JSON value, held as its text.
class Json {
 public:
  using Members = std::vector<std::pair<std::string, Json>>;

  Json() = default;  // null
  // NOLINTBEGIN(google-explicit-constructor): plain values stand wherever JSON can
  Json(std::string_view text);
  Json(const std::string& text) : Json(std::string_view(text)) {}
  Json(const char* text) : Json(std::string_view(text)) {}
  /// JSON has no infinity or NaN, which become null.
  Json(double number);
  template <std::integral Integer>
  Json(Integer number) : text_(!std::same_as<Integer, bool> ? std::to_string(number)
                               : number                     ? "true"
                                                            : "false") {}
  template <class Item>
  Json(const std::vector<Item>& items) : text_("[") {
    for (const Item& item : items) text_ += (text_.size() > 1 ? ", " : "") + Json(item).text_;
    text_ += "]";
  }
  // NOLINTEND(google-explicit-constructor)

  static Json object(const Members& members);

  const std::string& text() const { return text_; }

 private:
  std::string text_ = "null";
};

}  // namespace postlude::cli
