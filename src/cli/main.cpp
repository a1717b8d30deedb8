#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "cli/command.hpp"
#include "support/text.hpp"

namespace {

using namespace postlude::cli;

void add_subcommand(CLI::App& app, const Subcommand& subcommand, Invocation& invocation) {
  CLI::App& parser = *app.add_subcommand(subcommand.name, subcommand.summary);
  parser.footer(subcommand.footer);
  parser.callback([&] { invocation.subcommand = subcommand.name; });
  const Flag& function = usage().function;
  const Flag& declarations = usage().declarations;
  parser.add_option(function.names[0], invocation.function, function.help)->type_name("")->required();
  parser.add_option(declarations.names[0], invocation.declarations, declarations.help)
      ->type_name(declarations.value_name);
  for (const Flag& flag : subcommand.flags) {
    const std::string names = postlude::join(flag.names, ",");
    const auto keep = [&](const std::string& value) { invocation.flags[flag.names.back()] = value; };
    if (flag.value_name.empty()) {
      parser
          .add_flag_callback(
              names, [keep] { keep(""); }, flag.help)
          ->disable_flag_override();
    } else {
      parser.add_option_function<std::string>(names, keep, flag.help)->type_name(flag.value_name)->take_last();
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app(usage().summary, "postlude");
  app.set_version_flag("--version", usage().version);
  app.require_subcommand(0, 1);
  Invocation invocation;
  for (const Subcommand& subcommand : usage().subcommands) add_subcommand(app, subcommand, invocation);
  app.footer(usage().footer);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return static_cast<int>(app.exit(error) == 0 ? Status::Success : Status::BadArgument);
  }
  if (!invocation.subcommand.empty()) return static_cast<int>(execute(invocation));
  std::cerr << app.help();
  return static_cast<int>(Status::BadArgument);
}
