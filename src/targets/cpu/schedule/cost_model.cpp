#include "targets/cpu/schedule/cost_model.hpp"

#include <cmath>

namespace postlude::codegen::cpu {
namespace {

using namespace lowering;
using Loop = Method::Loop;
using Packing = Method::Packing;

// Cycles for each byte that is...
constexpr double kPacked = 0.12;    // read from beyond L2 and packed
constexpr double kReloaded = 0.04;  // brought back into L2 while multiplies wait for it
constexpr double kStreamed = 0.03;  // prefetched behind multiplies

// Cycles for each...
constexpr double kTile = 400;
constexpr double kRegisterTile = 40;  // beyond its multiplies
constexpr double kPage = 150;         // page that a run is the first to touch
constexpr double kRun = 20;           // run of memory that a row of a tile starts
constexpr double kStoredSum = 4;      // that goes to memory and comes back in later kernels
constexpr double kWakingThreads = 6000;
constexpr double kLeastTask = 12000;

double real(int64_t count) { return static_cast<double>(count); }

// The cost of starting to read a contiguous run of memory, when successive runs are `stride` elements apart.
double run_cycles(int64_t stride, DType dtype) {
  constexpr double kPageBytes = 4096;
  return kRun + kPage * std::min(1.0, std::abs(real(stride)) * ir::bytes_of(dtype) / kPageBytes);
}

// The factor by which multiplies slow down once a packed block is larger than a quarter of L2, since A and the
// epilogue's operands then start to evict it.
double crowding(const Blocking& blocking, DType operand, int64_t l2_bytes) {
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
         : packing == Packing::Transpose ? kPacked
                                         : 1;
}

}  // namespace

bool is_too_short_for_whole_rows(const lowering::Product& product, int threads) {
  if (product.panels[0].matrix.strides.back() == 0) return false;
  double rows = 1;
  double sharers = threads;  // how many threads read each of B's matrices
  for (int dim = 0; dim < length(product.shape) - 1; ++dim) {
    rows *= real(product.shape[dim]);
    if (product.panels[0].matrix.strides[dim] != 0) sharers /= real(product.shape[dim]);
  }
  if (sharers < 2) return false;
  const double columns = real(product.shape.back());
  const double saved =
      columns * real(product.k_extent * ir::bytes_of(product.operand_dtype)) * kPacked * (1 - 1 / sharers);
  return saved > 4 * kWakingThreads + rows * columns * kStoredSum / threads;
}

CostModel::CostModel(const lowering::Lowering& lowering, const ProductStage& stage, const Processor& processor)
    : stage_(stage), processor_(processor) {
  const ir::Program& program = stage.program;
  const auto add_stream = [&](ir::BufferId buffer, const ir::Affine& address) {
    if (address[kRow] != 0 && address[kColumn] != 0)
      cycles_per_row_ += run_cycles(address[kRow], lowering.buffers[buffer].dtype);
  };
  for (ir::ValueId id = 0; id < program.value_count(); ++id) {
    const ir::Instruction& instruction = program[id];
    if (program.variance(id).contains(kRow) && program.variance(id).contains(kColumn)) cycles_per_vector_ += 1;
    if (instruction.opcode == ir::Opcode::Load) add_stream(instruction.buffer, instruction.index);
    if (instruction.over.contains(kColumn)) cycles_per_row_ += 2 * kRun;
    if (instruction.over.contains(kRow)) cycles_per_column_ += 4;
  }
  for (const ir::Store& store : program.stores) add_stream(store.buffer, store.address);
}

double CostModel::packing_cycles(const Blocking& blocking) const {
  const Method& method = blocking.method;
  const double bytes =
      real(blocking.columns * blocking.slice_k) * method.word_bytes() / method.k_per_word(stage_.operand_dtype);
  const bool by_rows = method.b == Packing::Rows || method.loop == Loop::Rows;
  const int64_t runs =
      by_rows ? blocking.slice_k * stage_.parts() : blocking.columns * ceil_div(blocking.slice_k, blocking.block_k);
  const double outside_l2 = blocking.packed_bytes > processor_.l2_bytes ? kPacked : 0;
  return bytes * (outside_l2 + (method.b == Packing::Elements ? 1 : kPacked)) + real(runs) * kRun / 2;
}

double CostModel::row_cycles(const Blocking& blocking) const {
  const Method& method = blocking.method;
  const double columns = real(blocking.columns);
  const double k_blocks = real(ceil_div(blocking.slice_k, blocking.block_k));
  const double column_blocks = real(ceil_div(blocking.columns, blocking.block_columns));
  // A register tile at the edge does less, but cannot keep the multipliers busy.
  const double paid_columns = (columns + real(round_up(blocking.columns, method.tile_columns))) / 2;
  double cycles = paid_columns * real(blocking.slice_k) / products_per_cycle(method, stage_.operand_dtype);
  cycles *= crowding(blocking, stage_.operand_dtype, processor_.l2_bytes);
  cycles += cycles_per_row_ + cycles_per_vector_ * columns / method.lanes;
  cycles += k_blocks * paid_columns / method.tile_columns * kRegisterTile / method.tile_rows;
  cycles += column_blocks *
            (k_blocks * run_cycles(method.a == Packing::Transpose ? 0 : stage_.a.address[kRow], method.a_dtype) / 4 +
             real(blocking.slice_k * ir::bytes_of(method.a_dtype)) * cycles_per_byte_of_a(method.a));
  if (blocking.slices > 1) cycles += columns * method.word_bytes() * kPacked;
  if (blocking.whole_panel || k_blocks * column_blocks > 1) {
    const bool spills = blocking.rows * blocking.columns * method.word_bytes() > processor_.l2_bytes / 4;
    cycles += k_blocks * columns * method.word_bytes() * (spills ? 2 : 1) * kStreamed;
  }
  return cycles;
}

// Excludes the packing of B if packed blocks are reused from tile to tile; `cycles` then counts it once.
double CostModel::tile_cycles(const Blocking& blocking) const {
  const int64_t rows =
      blocking.method.loop == Loop::Packed ? blocking.rows : std::min(blocking.rows, stage_.extent(kRow));
  const double cycles = kTile + real(rows) * row_cycles(blocking) + cycles_per_column_ * real(blocking.columns);
  if (!blocking.keeps_b) return cycles + packing_cycles(blocking);
  return cycles + (blocking.packed_bytes > processor_.l2_bytes / 2 ? real(blocking.packed_bytes) * kReloaded : 0);
}

int64_t CostModel::tiles_per_task(const Blocking& blocking) const {
  const double packing = blocking.keeps_b ? packing_cycles(blocking) / real(blocking.tiles(stage_).rows) : 0;
  return std::min(blocking.tile_count(stage_),
                  static_cast<int64_t>(std::ceil(kLeastTask / (tile_cycles(blocking) + packing))));
}

double CostModel::cycles(const Blocking& blocking) const {
  const int64_t tiles = blocking.tile_count(stage_);
  const int64_t tasks = ceil_div(tiles, blocking.tiles_per_task);
  const int64_t threads = std::min<int64_t>(processor_.threads, tasks);
  const SlotCounts counts = blocking.tiles(stage_);
  // Tiles at the edges are smaller, and other threads make up the difference.
  const double filled =
      real(round_up(stage_.extent(kRow), blocking.method.tile_rows)) / real(counts.rows * blocking.rows) *
      real(stage_.extent(kGroup)) / real(counts.groups * blocking.groups) *
      real(round_up(stage_.extent(kColumn), blocking.method.lanes)) / real(counts.columns * blocking.width);
  const double task = tile_cycles(blocking) * real(blocking.tiles_per_task);
  double cycles = task * (1 + real(ceil_div(tasks, threads) - 1) * filled);
  const double packing = blocking.keeps_b ? packing_cycles(blocking) : 0;
  const int64_t panels = tiles / counts.rows;
  const bool straddles = panels % threads != 0 && threads % panels != 0 && counts.rows > 1;
  cycles += packing * real(ceil_div(panels, threads) + (straddles ? 1 : 0));
  // The last slices finish together, and one thread may be left to add up several tiles.
  if (blocking.slices > 1)
    cycles += kWakingThreads +
              real(stage_.extent(kRow) * blocking.columns * blocking.slices) * blocking.method.word_bytes() * kPacked;
  // Some thread is always late. The others steal its remaining tasks, and must pack B for them, but all then wait for
  // the task that it has begun.
  if (processor_.threads > 1) cycles += (threads > 1 ? kWakingThreads : 0) + (task + packing) / 4;
  return cycles;
}

}  // namespace postlude::codegen::cpu
