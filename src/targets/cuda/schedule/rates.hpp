#pragma once

namespace postlude::codegen::cuda {

/// The constants of the cost model for wgmma kernels, in cycles of a nominal clock. benchmarks/calibrate.cpp fits them
/// to measured times, and rewrites the numbers in this file. A line is 128 bytes of an operand.
struct Rates {
  // What limits one block's mainloop.
  double mma = 1.04;              // for each cycle of the tensor cores
  double fill = 0.197;            // for each line that reaches its shared memory
  double box = 88.7;              // for each TMA copy that it issues
  double gather = 6.5;            // for each line that it gathers
  double load_latency = 1.9e+03;  // which the ring's stages cover between them
  double cached_latency = 411;
  double multicast_latency = 192;

  // What limits all blocks together. The card is limited by power, so each byte that moves slows the tensor cores.
  double mma_energy = 0.3;
  double operand_energy = 0.315;  // for each line that wgmma reads
  double fill_energy = 0.4;
  double l2_energy = 0.65;
  double memory_energy = 0.475;
  double idle_energy = 0.0897;     // for each cycle of the slowest block
  double l2 = 1.77;                // for each line that a multiprocessor fetches
  double shared_fetch = 0.47;      // a line that many blocks want at once counts as this much of one
  double tall_fetch = 1.99;        // a line of A counts as this many where a band's rows outnumber the columns
  double transposed_fetch = 1.74;  // the same for a line of an N-major B
  double multicast_fetch = 1.08;   // and for a line that is multicast
  double partial_box = 10.4;       // and for a line of an M-major A's last box that lies past M
  double misaligned = 0.489;       // lines that straddle two of L2's count this much more
  double memory = 1.9;             // for each nanosecond at memory's peak bandwidth
  double uneven = 0.281;        // blocks that leave multiprocessors idle crowd into some GPCs, unless they are clusters
  double second_half = 0.0858;  // each half of L2 keeps its own copy of a line, which costs this much of a read
  double second_half_a = 0.246;      // the same for A
  double second_half_apart = 0.671;  // and more for B, where a 1x2 cluster keeps its readers from being neighbours
  double cached_bytes = 6.36e+06;    // of operands, that may still be in L2

  // Each tile's epilogue, beside its instructions.
  double tile = 1.17e+03;
  double column = 1.79;            // of each strip that a warp stores
  double store = 0.0983;           // for each of the tile's elements
  double last_store = 0.0149;      // more for those of the last wave, which all blocks store at once
  double ping_pong_gap = 926;      // between one warpgroup's mainloop and the other's
  double ping_pong_clock = 0.055;  // tensor cores that never pause run this much slower

  // Once in a kernel.
  double start = 317;
  double large_start = 621;  // a block that fills its multiprocessor cannot start until the previous kernel's has ended
  double multicast_start = 1.01e+03;
  double split = 1.52e+03;
  double split_peer = 8.97;      // for each block of the cluster
  double split_element = 0.402;  // that crosses to another block
  double spread = 207;           // the same three for a split through memory
  double spread_peer = 457;
  double spread_read = 0.191;
  double spread_write = 0.00666;  // for each of a multiprocessor's share of the sums
  double swapped_write = 0.0498;  // more where they are transposed on the way
  double swap = 37.4;
  double swap_element = 0.104;
  double crowding = 1.31;  // how much more the epilogues of two solo blocks cost on one multiprocessor
};

}  // namespace postlude::codegen::cuda
