#pragma once

// AMX's instructions, for bfloat16 and int8. Each of its eight tiles is set up as 16 rows of 16 words.

#include "targets/cpu/kernel/access.hpp"

using Word = u32;
constexpr int kKPerWord = sizeof(Word) / sizeof(Stored<Operand>);
constexpr Word kBiasOfB = 0;

#if !defined(POSTLUDE_STAND_INS)
// Linux faults a process that uses AMX without first asking permission. The kernel asks for itself, since an exported
// one runs without Postlude's runtime.
__attribute__((constructor)) static void ask_for_tiles() {
  constexpr long kArchPrctl = 158, kRequestPermission = 0x1023, kTileData = 18;
  long result = kArchPrctl;
  asm volatile("syscall" : "+a"(result) : "D"(kRequestPermission), "S"(kTileData) : "rcx", "r11", "memory");
}

FN void configure_tiles() {
  struct Configuration {
    u8 palette, reserved[15];
    u16 row_bytes[16];
    u8 rows[16];
  };
  alignas(64) static constexpr Configuration kFull = {
      1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  asm volatile("ldtilecfg %0" : : "m"(kFull));
}

FN void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
FN void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
FN void load_tile(const void* address, i64 row_bytes) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(address), "r"(row_bytes) : "memory");
}

/// For data that is used once, and should not push the rest out of L1.
template <int kTile>
FN void stream_tile(const void* address, i64 row_bytes) {
  asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(address), "r"(row_bytes) : "memory");
}

template <int kTile>
FN void store_tile(void* address, i64 row_bytes) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kTile), "r"(address), "r"(row_bytes) : "memory");
}

template <int kElementBytes, int kTotal, int kA, int kB>
FN void multiply_tiles() {
  if constexpr (kElementBytes == 1) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kTotal), "i"(kA), "i"(kB));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kTotal), "i"(kA), "i"(kB));
  }
}
#endif
