#include "cli/command.hpp"

#include "binding.hpp"

namespace postlude::binding {

void bind_command(nb::module_& module) {
  using namespace cli;
  nb::class_<Flag>(module, "Flag")
      .def_ro("names", &Flag::names)
      .def_ro("value_name", &Flag::value_name)
      .def_ro("help", &Flag::help);
  nb::class_<Subcommand>(module, "Subcommand")
      .def_ro("name", &Subcommand::name)
      .def_ro("summary", &Subcommand::summary)
      .def_ro("footer", &Subcommand::footer)
      .def_ro("flags", &Subcommand::flags);
  nb::class_<Usage>(module, "Usage")
      .def_ro("version", &Usage::version)
      .def_ro("summary", &Usage::summary)
      .def_ro("footer", &Usage::footer)
      .def_ro("function", &Usage::function)
      .def_ro("declarations", &Usage::declarations)
      .def_ro("subcommands", &Usage::subcommands);
  module.def("usage", &usage);
  // Words come as bytes, because a path need not be text.
  module.def("execute", [](const std::string& subcommand, const nb::bytes& function,
                           const std::vector<nb::bytes>& declarations, const std::map<std::string, nb::bytes>& flags) {
    const auto word = [](const nb::bytes& bytes) { return std::string(bytes.c_str(), bytes.size()); };
    Invocation invocation{subcommand, word(function), {}, {}};
    for (const nb::bytes& declaration : declarations) invocation.declarations.push_back(word(declaration));
    for (const auto& [flag, value] : flags) invocation.flags[flag] = word(value);
    return static_cast<int>(execute(invocation));
  });
}

}  // namespace postlude::binding
