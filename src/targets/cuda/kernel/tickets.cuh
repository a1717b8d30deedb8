#pragma once

// Which tile a cluster takes in each of its turns. Tiles are usually dealt out in rotation.
//
// Over a grouped product's many weights, that lets blocks drift apart until each fetches from memory what they could
// have shared in L2. There the first block's producer draws a tile from a counter just as it needs one, and hands its
// index to the rest of the cluster as a ticket.

#include "targets/cuda/kernel/ptx.cuh"

namespace kernel {

/// A place in the ring of tickets. Each block has a copy, but only the first one's `taken` is used.
struct Ticket {
  u32 at, parity;

  FN explicit Ticket(int turn) : at(kTicketsAt + turn % kTickets * kTicketBytes), parity(turn / kTickets % 2) {}
  FN Barrier posted() const { return {shared_address(at)}; }
  FN Barrier taken() const { return {shared_address(at + 8)}; }
  FN volatile int& index() const { return *reinterpret_cast<int*>(shared + at + 16); }

  FN void post(int tile) const {
    taken().wait(parity ^ 1);
    index() = tile;
    posted().arrive_in_block(0);
    if constexpr (kCluster > 1) posted().send_to_block(1, at + 16, tile);
  }

  FN int read() const {
    posted().wait(parity);
    return index();
  }
};

FN void initialise_tickets() {
  for (int turn = 0; kDrawsTiles && turn < kTickets; ++turn) {
    Ticket(turn).posted().initialise(1);
    Ticket(turn).taken().initialise(kCluster * kTileWarps + kCluster - 1);
  }
}

FN int dealt_tile(int turn) { return blockIdx.x / kCluster + turn * (gridDim.x / kCluster); }

/// For a block's one producing thread.
FN int producers_tile(const Parameters& p, int turn, int rank) {
  if constexpr (!kDrawsTiles) return dealt_tile(turn);
  const Ticket ticket(turn);
  if (rank > 0) {
    const int tile = ticket.read();
    ticket.taken().arrive_in_block(0);
    return tile;
  }
  const int tile = atomicAdd(tile_counter(p), 1U) + 1;  // it starts as all ones
  ticket.post(tile);
  return tile;
}

/// For each whole warp that computes the tile.
FN int consumers_tile(int turn) {
  if constexpr (!kDrawsTiles) return dealt_tile(turn);
  const Ticket ticket(turn);
  const int tile = __shfl_sync(~0U, ticket.read(), 0);
  if (lane() == 0) ticket.taken().arrive_in_block(0);
  return tile;
}

}  // namespace kernel
