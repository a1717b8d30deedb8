#include "targets/cpu/schedule/cost_model.hpp"

#include <cmath>

namespace postlude::codegen::cpu {
namespace {

using Loop = Method::Loop;
using Packing = Method::Packing;

// Cycles for each byte that is...
constexpr double kPacked = 0.12;      // read from beyond L2 and packed
constexpr double kTransposed = 0.35;  // of A, gathered a few elements from each line and transposed
constexpr double kReloaded = 0.04;    // brought back into L2 while multiplies wait for it
constexpr double kStreamed = 0.03;    // prefetched behind multiplies

// Cycles for each...
constexpr double kTile = 400;
constexpr double kRegisterTile = 40;  // beyond its multiplies
constexpr double kPage = 150;         // page that a run is the first to touch
constexpr double kRun = 20;           // run of memory that a row of a tile starts
constexpr double kStoredSum = 4;      // that goes to memory and comes back in later kernels
constexpr double kWakingThreads = 6000;
constexpr double kLeastTask = 12000;

double real(int64_t count) { return static_cast<double>(count); }

// The cost of starting to read a contiguous run of memory, when successive runs are `bytes` apart.
double run_cycles(int64_t bytes) {
  constexpr double kPageBytes = 4096;
  return kRun + kPage * std::min(1.0, std::abs(real(bytes)) / kPageBytes);
}

// The factor by which multiplies slow down once a packed block is larger than a quarter of L2, since A and the
// epilogue's operands then start to evict it.
double crowding(const Candidate& blocking, DType operand, int64_t l2_bytes) {
  const Method& method = blocking.method;
  if (method.loop != Loop::Packed) return 1;
  const double bytes =
      real(blocking.block_columns * blocking.block_k) * method.word_bytes() / method.k_per_word(operand);
  return 1 +
         (method.instruction == Method::Instruction::Amx ? 0.15 : 0.03) * std::max(0.0, 4 * bytes / real(l2_bytes) - 1);
}

double products_per_cycle(const Method& method, DType operand) {
  // AMX could do 16 times one vector, but waits on L2 for about half of its time.
  return (method.instruction == Method::Instruction::Amx ? 9 : 2) * method.lanes * method.k_per_word(operand);
}

double cycles_per_byte_of_a(Packing packing) {
  return packing == Packing::InPlace     ? kStreamed
         : packing == Packing::Rows      ? 2 * kStreamed
         : packing == Packing::Transpose ? kTransposed
                                         : 1;
}

// A transposed A is packed many rows at a time, so a tile may be taller than the whole product.
int64_t multiplied_rows(const Candidate& blocking, int64_t rows) {
  return std::min(blocking.rows,
                  blocking.method.loop == Loop::Packed ? round_up(rows, blocking.method.tile_rows) : rows);
}

}  // namespace

bool is_too_short_for_whole_rows(const lowering::Product& product, int threads) {
  if (product.panels[0].matrix.strides.back() == 0) return false;
  Size rows = 1;
  Size matrices = 1;
  for (int dim = 0; dim < length(product.shape) - 1; ++dim) {
    rows *= product.shape[dim];
    if (product.panels[0].matrix.strides[dim] != 0) matrices *= product.shape[dim];
  }
  if (2 * matrices > threads) return false;
  // Both sides are in hundredths of a cycle, times `threads`.
  const auto hundredths = [](double cycles) { return std::llround(100 * cycles); };
  const Size& columns = product.shape.back();
  const Size saved = columns * product.k_extent * ir::bytes_of(product.operand_dtype) * hundredths(kPacked);
  return saved * (threads - matrices) >
         hundredths(4 * kWakingThreads) * threads + rows * columns * hundredths(kStoredSum);
}

CostModel::CostModel(const Problem& problem) : problem_(problem), cycles_per_row_(2 * kRun * problem.row_reductions) {
  for (const int64_t bytes : problem.stream_row_bytes) cycles_per_row_ += run_cycles(bytes);
}

double CostModel::packing_cycles(const Candidate& blocking) const {
  const Method& method = blocking.method;
  const double bytes =
      real(blocking.columns * blocking.slice_k) * method.word_bytes() / method.k_per_word(problem_.operand_dtype);
  const bool by_rows = method.b == Packing::Rows || method.loop == Loop::Rows;
  const int64_t runs =
      by_rows ? blocking.slice_k * problem_.parts : blocking.columns * ceil_div(blocking.slice_k, blocking.block_k);
  const double outside_l2 = blocking.packed_bytes(problem_.operand_dtype) > problem_.processor.l2_bytes ? kPacked : 0;
  return bytes * (outside_l2 + (method.b == Packing::Elements ? 1 : kPacked)) + real(runs) * kRun / 2;
}

double CostModel::row_cycles(const Candidate& blocking) const {
  const Method& method = blocking.method;
  const double columns = real(blocking.columns);
  const double k_blocks = real(ceil_div(blocking.slice_k, blocking.block_k));
  const double column_blocks = real(ceil_div(blocking.columns, blocking.block_columns));
  // A register tile at the edge does less, but cannot keep the multipliers busy.
  const double paid_columns = (columns + real(round_up(blocking.columns, method.tile_columns))) / 2;
  double cycles = paid_columns * real(blocking.slice_k) / products_per_cycle(method, problem_.operand_dtype);
  cycles *= crowding(blocking, problem_.operand_dtype, problem_.processor.l2_bytes);
  cycles += cycles_per_row_ + problem_.elementwise * columns / method.lanes;
  cycles += k_blocks * paid_columns / method.tile_columns * kRegisterTile / method.tile_rows;
  cycles += column_blocks * (k_blocks * run_cycles(method.a == Packing::Transpose ? 0 : problem_.a_row_bytes) / 4 +
                             real(blocking.slice_k * ir::bytes_of(method.a_dtype)) * cycles_per_byte_of_a(method.a));
  if (blocking.slices > 1) cycles += columns * method.word_bytes() * kPacked;
  if (blocking.whole_panel || k_blocks * column_blocks > 1) {
    const bool spills = multiplied_rows(blocking, problem_.rows) * blocking.columns * method.word_bytes() >
                        problem_.processor.l2_bytes / 4;
    cycles += k_blocks * columns * method.word_bytes() * (spills ? 2 : 1) * kStreamed;
  }
  return cycles;
}

// Excludes the packing of B if packed blocks are reused from tile to tile; `cycles` then counts it once.
double CostModel::tile_cycles(const Candidate& blocking) const {
  const double cycles = kTile + real(multiplied_rows(blocking, problem_.rows)) * row_cycles(blocking) +
                        4 * problem_.column_reductions * real(blocking.columns);
  if (blocking.keeps_b == 0) return cycles + packing_cycles(blocking);
  return cycles + (blocking.packed_bytes(problem_.operand_dtype) > problem_.processor.l2_bytes / 2
                       ? real(blocking.packed_bytes(problem_.operand_dtype)) * kReloaded
                       : 0);
}

double CostModel::cycles(Candidate& blocking) const {
  const struct {
    int64_t rows, groups, columns;
  } counts{ceil_div(problem_.rows, blocking.rows), ceil_div(problem_.groups, blocking.groups),
           ceil_div(problem_.columns, blocking.width)};
  const int64_t tiles = counts.rows * counts.groups * counts.columns * problem_.batches * blocking.slices;
  const double tile = tile_cycles(blocking);
  const double packing = blocking.keeps_b != 0 ? packing_cycles(blocking) : 0;
  blocking.tiles_per_task =
      std::min(tiles, static_cast<int64_t>(std::ceil(kLeastTask / (tile + packing / real(counts.rows)))));
  const int64_t tasks = ceil_div(tiles, blocking.tiles_per_task);
  const int64_t threads = std::min<int64_t>(problem_.processor.threads, tasks);
  // Tiles at the edges are smaller, and other threads make up the difference.
  const double filled =
      real(round_up(problem_.rows, blocking.method.tile_rows)) /
      real(counts.rows * std::min(blocking.rows, round_up(problem_.rows, blocking.method.tile_rows))) *
      real(problem_.groups) / real(counts.groups * blocking.groups) *
      real(round_up(problem_.columns, blocking.method.lanes)) / real(counts.columns * blocking.width);
  const double task = tile * real(blocking.tiles_per_task);
  double cycles = task * (1 + real(ceil_div(tasks, threads) - 1) * filled);
  const int64_t panels = tiles / counts.rows;
  const bool straddles = panels % threads != 0 && threads % panels != 0 && counts.rows > 1;
  cycles += packing * real(ceil_div(panels, threads) + (straddles ? 1 : 0));
  // The last slices finish together, and one thread may be left to add up several tiles.
  if (blocking.slices > 1)
    cycles += kWakingThreads +
              real(problem_.rows * blocking.columns * blocking.slices) * blocking.method.word_bytes() * kPacked;
  // Some thread is always late. The others steal its remaining tasks, and must pack B for them, but all then wait for
  // the task that it has begun.
  if (problem_.processor.threads > 1) cycles += (threads > 1 ? kWakingThreads : 0) + (task + packing) / 4;
  return cycles;
}

}  // namespace postlude::codegen::cpu
