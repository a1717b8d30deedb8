#include "cli/command.hpp"

// The build gives the number, and tools that read this file alone have none.
#ifndef POSTLUDE_VERSION
#define POSTLUDE_VERSION "unversioned"
#endif

namespace postlude::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  postlude run 'silu(accum) + 1' --shape 100x200x30
  postlude run 'relu(x @ w) @ v'
  postlude explain 'gelu(accum + bias)' --dtype bf16 --target sm90
  postlude bench layer.py residual=MxN eps=1e-5 --shape 4096x1024x1024

Exit status:
  0  success                                 3  the function cannot be compiled
  1  a result disagrees with the reference   4  a compiler, driver or device failed
  2  a bad argument or file                  5  a fault in Postlude)";

constexpr const char* kDeclarations = R"(Declarations:
  alpha=0.5       a number, passed at run time
  bias=N          random data; the default, except in a run that is given a file
  w=KxN           the default for a product's b; its a is MxK, and a later b is NxN
  c=MxN:f16:F     extents are numbers, M, N, K, or such as N/2; then a dtype; F is Fortran order
  labels=M:i64    random integers below N
  scale=:f32      a 0-d array
  c=c.npy         a file; c=c.npy:bf16 converts it
  bias=none       an absent array, which reads as zero

Example:
  )";

Subcommand subcommand(const char* name, const char* summary, const char* example, const std::vector<Flag>& own) {
  std::vector<Flag> flags = {
      {{"--shape"}, "MxNxK", "The product's sizes (default: those of -a and -b, or 512x768x256)"},
      {{"--dtype"}, "DTYPE", "The operands' dtype: f32 (default), f64, f16, bf16, e4m3, e5m2 or i8"},
      {{"-a"}, "ARRAY", "The left operand of accum, as in a declaration: a.npy, or 8xMxK for a batch (default: MxK)"},
      {{"-b"}, "ARRAY", "The right operand: b.npy, or KxN:F for a linear layer's weight (default: KxN)"},
      {{"--target"}, "TARGET", "cpu, sm80, sm90, reference, or auto (default) for a GPU if there is one"},
      {{"--strict"}, "", "Refuse to store an intermediate of the product's size"},
      {{"--precise"}, "", "Keep exp, erf and their kin within 4 ulp for narrow operands too"},
      {{"--tf32"}, "", "Let f32 operands use a GPU's tensor cores"},
  };
  flags.insert(flags.end(), own.begin(), own.end());
  flags.push_back({{"--json"}, "", "Print the outcome, or the error, as one JSON object"});
  return {name, summary, std::string(kDeclarations) + example, flags};
}

std::vector<Subcommand> subcommands() {
  const Flag tune = {{"--tune"}, "", "On a GPU, time the candidate schedules and remember the fastest"};
  const Flag force = {{"--force"}, "", "Let --output replace files"};
  return {
      subcommand("run", "Run a function, and check it against the reference",
                 "postlude run 'alpha * accum + c' alpha=0.5 c=c.npy -a a.npy -b b.npy -o d.npy",
                 {tune,
                  {{"--seed"}, "INTEGER", "For the random data (default: 0)"},
                  {{"--tolerance"}, "ERROR", "The relative error allowed (default: by the dtypes and the function)"},
                  {{"--no-check"}, "", "Leave out the reference, which is slow at large sizes"},
                  {{"-o", "--output"}, "PATH", "Save the one result as this .npy file, or all in this folder"},
                  force}),
      subcommand("explain", "Show the loads, kernels, schedules, copies and bytes saved",
                 "postlude explain 'softmax(accum, -1)' --dtype bf16 --target sm90 --ir simplify",
                 {{{"--ir"}, "PASS", "Also show the IR after a pass: trace, stage, another's name, or all"},
                  {{"--source"}, "", "Also show the generated kernels"}}),
      subcommand("emit", "Write stand-alone source, for any M, and its C header",
                 "postlude emit 'gelu(accum + bias)' --shape 64x3072x768 --dtype bf16 --target sm90 -o bias_gelu.cu",
                 {{{"-o", "--output"}, "PATH", "The source, whose stem names the C functions (required)"},
                  {{"--format"}, "FORMAT", "native (default), or cutlass for an epilogue visitor tree"},
                  {{"--architecture"}, "SM", "For cutlass: 80, 90 or 100 (default: the target's)"}}),
      subcommand("draw", "Draw the graph before and after the passes, with Graphviz",
                 "postlude draw 'relu(accum + bias) * 1' -o graph.svg",
                 {{{"--only"}, "WHEN", "before or after (default: both, side by side)"},
                  {{"-o", "--output"}, "PATH", "A .dot, .svg, .png or .pdf file (default: print the .dot text)"},
                  force}),
      subcommand("bench", "Time a function: fused, unfused, and its products alone",
                 "postlude bench 'gelu(accum + bias)' --shape 8192x3072x768 --dtype bf16 -b KxN:F",
                 {tune, {{"--seconds"}, "SECONDS", "How long to time for (default: 2)"}}),
  };
}

}  // namespace

const Usage& usage() {
  static const Usage whole = {
      "postlude " POSTLUDE_VERSION,
      "Fuses the code around a matrix product into the product's own kernel.",
      kFooter,
      {{"function"},
       "FUNCTION",
       "An expression with @, or in accum, which is a @ b; a file with a def; or - for standard input"},
      {{"declarations"}, "NAME=VALUE", "The function's arguments; see below"},
      subcommands()};
  return whole;
}

}  // namespace postlude::cli
