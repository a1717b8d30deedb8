#include "targets/cuda/schedule/accesses.hpp"

#include "lowering/indexer.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kSwizzleLines = 8;         // the swizzle repeats after this many lines, so boxes are aligned to them
constexpr int kMostEarlyRegisters = 24;  // for loads issued before the mainloop, which stay live throughout it

// Whether an offset is known to be a multiple of `unit`, so that it keeps runs of so many elements aligned.
bool is_multiple(const Program& program, ValueId offset, int unit) {
  return std::ranges::all_of(steps_of(program, offset), [&](const Size& step) { return step % unit == 0; });
}

}  // namespace

class AccessPlanner::Attempt {
 public:
  Attempt(AccessPlanner& planner, const Tiling& tiling, int slot_budget)
      : planner_(planner),
        lowering_(planner.lowering_),
        program_(planner.stage_.program),
        settings_(planner.settings_),
        tiling_(tiling),
        slot_budget_(slot_budget) {}

  Accesses run() {
    for (const EpiloguePass& pass : *planner_.passes_) {
      PassStreams& streams = accesses_.streams.emplace_back();
      const bool may_stage_loads = tiling_.architecture->has_tma && accesses_.staged_passes < 32;
      used_ = 0;
      for (const ValueId id : pass.values) {
        if (program_[id].opcode != Opcode::Load || lowering_.buffers[program_[id].buffer].by_value) continue;
        if (!program_.variance(id).contains(kColumn)) {
          fetch_early(id);
        } else if (is_subtile_pass(pass) && !fetch_as_vector(id)) {
          streams.loads.emplace(id, load_stream(id, may_stage_loads));
        }
      }
      used_ = 0;
      for (const Store& store : pass.stores) {
        if (is_subtile_pass(pass)) streams.stores.push_back(store_stream(store));
      }
      streams.staged_index = accesses_.staged_passes;
      if (streams.stages_loads()) accesses_.loading_passes |= 1U << streams.staged_index;
      if (streams.stages()) ++accesses_.staged_passes;
    }
    accesses_.loaded_subtiles = tiling_.subtiles() / (groups_share_loads() ? tiling_.groups : 1);
    return std::move(accesses_);
  }

 private:
  // Whether the staged arguments are the same in each group of columns, as a rotation's angles are in each head. They
  // then stay in registers, where they take no more room than the first group's sums leave.
  bool groups_share_loads() const {
    int bytes = 0;
    for (const PassStreams& streams : accesses_.streams) {
      for (const auto& [id, stream] : streams.loads) {
        if (!stream.is_staged()) continue;
        if (program_.variance(id).contains(kGroup)) return false;
        bytes += bytes_of(program_[id].type);
      }
    }
    return accesses_.staged_passes == 1 && bytes > 0 && bytes <= 4 * tiling_.parts;
  }

  Copy& copy_of(BufferId buffer, const Affine& address, bool stores, int rows = kSubtileRows) const {
    const DType dtype = lowering_.buffers[buffer].dtype;
    const int box_columns = std::min(tiling_.subtile_columns, kLineBytes / bytes_of(dtype));
    const auto [entry, fresh] = planner_.copies_.try_emplace({buffer, address, stores, rows, box_columns});
    if (fresh) {
      entry->second.descriptor = describe_copy({buffer, address, {{kRow, rows}, {kColumn, box_columns}}, dtype, stores},
                                               planner_.stage_, lowering_.buffers);
    }
    return entry->second;
  }

  Intrinsic intrinsic_for(Copy& copy, const std::vector<Intrinsic>& wanted) const {
    const auto [entry, fresh] = copy.intrinsics.try_emplace(wanted);
    if (fresh) entry->second = choose_intrinsic(copy.descriptor, wanted, settings_.switches);
    return entry->second;
  }

  bool reserve_early(int registers) {
    if (early_registers_ + registers > kMostEarlyRegisters) return false;
    early_registers_ += registers;
    return true;
  }

  int bytes_loaded(ValueId id) const { return bytes_of(lowering_.buffers[program_[id].buffer].dtype); }

  void fetch_early(ValueId id) {
    const Axes& variance = program_.variance(id);
    const int count =
        (variance.contains(kRow) ? 2 * tiling_.mma_tiles : 1) * (variance.contains(kGroup) ? tiling_.groups : 1);
    if (program_[id].operands.empty() && !accesses_.early_loads.contains(id) &&
        reserve_early(count * ((bytes_loaded(id) + 3) / 4))) {
      accesses_.early_loads.insert(id);
    }
  }

  bool fetch_as_vector(ValueId id) {
    if (accesses_.row_vectors.contains(id)) return true;
    const int registers = (tiling_.groups * tiling_.width + 63) / 64 * ((bytes_loaded(id) + 1) / 2);
    if (program_.variance(id).contains(kRow) || !program_[id].operands.empty() || !reserve_early(registers))
      return false;
    Copy& copy = copy_of(program_[id].buffer, program_[id].index, false, 1);
    accesses_.row_vectors.emplace(id, Stream{copy.descriptor, intrinsic_for(copy, {Intrinsic::Pairs})});
    return true;
  }

  // Chooses a stream's intrinsic. One of `staged` is preferred if the slot has room, and that room is then reserved.
  Stream placed(Copy& copy, std::vector<Intrinsic> staged, bool may_pair) {
    Stream stream{copy.descriptor, Intrinsic::Elements};
    const int64_t alignment =
        kSwizzleLines * stream.descriptor.dimensions[0].box.value() * stream.descriptor.element_bytes();
    const int start = static_cast<int>(round_up(used_, alignment));
    const int end = static_cast<int>(round_up(start + stream.subtile_bytes(tiling_), kSwizzleLines * kLineBytes));
    if (end > slot_budget_) staged.clear();
    if (may_pair) staged.push_back(Intrinsic::Pairs);
    stream.intrinsic = intrinsic_for(copy, staged);
    if (stream.is_staged()) {
      stream.offset = start;
      used_ = start + stream.subtile_bytes(tiling_);
      accesses_.slot_bytes = std::max(accesses_.slot_bytes, end);
    }
    return stream;
  }

  Stream load_stream(ValueId id, bool may_stage) {
    const Instruction& load = program_[id];
    const auto keeps_pairs = [&](ValueId offset) {
      return !program_.variance(offset).contains(kColumn) && is_multiple(program_, offset, 2);
    };
    return placed(copy_of(load.buffer, load.index, false),
                  may_stage && load.operands.empty() ? std::vector{Intrinsic::TmaLoad} : std::vector<Intrinsic>{},
                  std::ranges::all_of(load.operands, keeps_pairs));
  }

  Stream store_stream(const Store& store) {
    Copy& copy = copy_of(store.buffer, store.address, true);
    if (store.offset) {
      const bool moves_columns =
          (program_.variance(*store.offset) | program_.variance(store.when.value())).contains(kColumn);
      const auto keeps_runs = [&](int unit) { return !moves_columns && is_multiple(program_, *store.offset, unit); };
      const bool keeps_vectors = keeps_runs(kFullAlignment / bytes_of(copy.descriptor.dtype));
      return placed(copy, keeps_vectors ? std::vector{Intrinsic::StagedVectors} : std::vector<Intrinsic>{},
                    keeps_runs(2));
    }
    if (store.when) return {copy.descriptor, Intrinsic::Elements};
    std::vector staged = {Intrinsic::StagedVectors, Intrinsic::StagedElements};
    // TMA would write on past the end of a group of rows.
    if (tiling_.architecture->has_tma && !planner_.stage_.ends) staged.insert(staged.begin(), Intrinsic::TmaStore);
    return placed(copy, staged, true);
  }

  AccessPlanner& planner_;
  const Lowering& lowering_;
  const Program& program_;
  const Settings& settings_;
  const Tiling& tiling_;
  int slot_budget_;
  Accesses accesses_;
  int used_ = 0;  // bytes of a slot that the current pass's loads, or its stores, have taken
  int early_registers_ = 0;
};

AccessPlanner::AccessPlanner(const Lowering& lowering, const ProductStage& stage, const Settings& settings)
    : lowering_(lowering),
      stage_(stage),
      settings_(settings),
      passes_(std::make_shared<const std::vector<EpiloguePass>>(
          schedule_passes(stage.program, stage.accumulators() * stage.parts()))) {}

Accesses AccessPlanner::plan(const Tiling& tiling, int slot_budget) {
  return Attempt(*this, tiling, slot_budget).run();
}

}  // namespace postlude::codegen::cuda
