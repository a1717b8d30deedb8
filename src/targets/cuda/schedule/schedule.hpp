#pragma once

#include <span>

#include "targets/cuda/schedule/accesses.hpp"
#include "targets/cuda/schedule/operands.hpp"

namespace postlude::codegen::cuda {

/// Where tiles exchange each reduction along their rows.
struct Mailbox {
  ir::BufferId buffer;
  std::map<ir::ValueId, ir::Affine> boxes;  // a warp's own, for each reduction
};

/// The ring through which a cluster's tiles are announced, as kernel/tickets.cuh has it.
constexpr int kTickets = 4;
constexpr int kTicketBytes = 24;

/// Every choice that a product kernel is generated from. It is also the one definition of shared memory's layout.
struct Schedule {
  Tiling tiling;
  std::span<const EpiloguePass> passes;  // the planner's
  Accesses accesses;
  bool grouped_rows = false;
  bool draws_tiles = false;
  int stages = 0;
  int slots = 1;
  std::optional<Mailbox> mailbox{};
  bool unrolled = true;  // a very long epilogue loops over a fragment instead, or it would take minutes to compile

  /// wgmma reads all of a tile's rows of A, loaded or not.
  int ring_bytes() const {
    return stages * tiling.stage_bytes() + std::max(0, tiling.rows() * kLineBytes - tiling.block_bytes());
  }
  /// Without persistence there is no next tile to load, so the slots can lie over the ring.
  int staging_at() const { return tiling.hopper() ? ring_bytes() : 0; }
  int barriers_at() const {
    return std::max(ring_bytes(), staging_at() + tiling.consumer_warps() * slots * accesses.slot_bytes);
  }
  int tickets_at() const {
    return barriers_at() + (tiling.hopper() ? 8 * (2 * stages + tiling.consumer_warps() * slots) : 0);
  }
  int shared_bytes() const { return tickets_at() + (draws_tiles ? kTickets * kTicketBytes : 0); }
};

/// Empty if the tiling leaves no room for a ring.
std::optional<Schedule> fit_schedule(AccessPlanner& planner, const lowering::ProductStage& stage, const Tiling& tiling,
                                     const Gpu& gpu);

/// Picks the tiling with the least estimated time, and lists the names of all that fit, likeliest first.
Tiling choose_tiling(const lowering::Lowering& lowering, const lowering::ProductStage& stage, const OperandForm& form,
                     const Settings& settings, std::vector<std::string>& names);

}  // namespace postlude::codegen::cuda
