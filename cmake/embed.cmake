# Run as a script: writes OUTPUT, a C++ file that holds the text of each kernel header in FILES (relative to ROOT).
set(entries "")
foreach(file IN LISTS FILES)
  file(READ "${ROOT}/${file}" text)
  string(APPEND entries "      {\"${file}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include <map>

#include \"codegen/embedded.hpp\"

std::string_view postlude::codegen::embedded_header(std::string_view path) {
  static const std::map<std::string_view, std::string_view> headers = {
${entries}  };
  return headers.at(path);
}
")
