#pragma once

namespace postlude::codegen::cuda {

/// The constants of the cost model for wgmma kernels, in cycles of a nominal clock. benchmarks/calibrate.cpp fits them
/// to measured times, and rewrites the numbers in this file. A line is 128 bytes of an operand.
struct Rates {
  // What limits one block's mainloop.
  double mma = 1.09;               // for each cycle of the tensor cores
  double fill = 0.559;             // for each line that reaches its shared memory
  double box = 90.3;               // for each TMA copy that it issues
  double load_latency = 2.23e+03;  // which the ring's stages cover between them
  double cached_latency = 852;
  double multicast_latency = 200;

  // What limits all blocks together. The card is limited by power, so each byte that moves slows the tensor cores.
  double mma_energy = 0.351;
  double operand_energy = 0.379;  // for each line that wgmma reads
  double fill_energy = 0.46;
  double l2_energy = 0.45;
  double memory_energy = 0.633;
  double idle_energy = 0.0773;     // for each cycle of the slowest block
  double l2 = 1.82;                // for each line that a multiprocessor fetches
  double shared_fetch = 0.725;     // a line that many blocks want at once counts as this much of one
  double misaligned = 1.56;        // lines that straddle two of L2's count this much more
  double memory = 1.91;            // for each nanosecond at memory's peak bandwidth
  double second_half = 0.166;      // each half of L2 keeps its own copy of a line, which costs this much of a read
  double cached_bytes = 9.87e+06;  // of operands, that may still be in L2

  // Each tile's epilogue, beside its instructions.
  double tile = 797;
  double column = 0.762;            // of each strip that a warp stores
  double store = 0.0727;            // for each of the tile's elements
  double ping_pong_gap = 322;       // between one warpgroup's mainloop and the other's
  double ping_pong_clock = 0.0149;  // tensor cores that never pause run this much slower

  // Once in a kernel.
  double start = 839;
  double large_start = 584;  // a block that fills its multiprocessor cannot start until the previous kernel's has ended
  double multicast_start = 1.79e+03;
  double split = 1.83e+03;
  double split_peer = 35.2;      // for each block of the cluster
  double split_element = 0.425;  // that crosses to another block
  double spread = 2.05e+03;      // the same three for a split through memory
  double spread_peer = 211;
  double spread_read = 0.0751;
  double spread_write = 0.0435;  // for each of a multiprocessor's share of the sums
  double swap = 96.4;
  double swap_element = 0.0564;
  double crowding = 0.303;  // the share of its time that a block loses when another is on its multiprocessor
};

}  // namespace postlude::codegen::cuda
