// What Intel's manual says that the instructions in vnni.hpp and amx.hpp do.

#define POSTLUDE_STAND_INS

template <class Totals, class Words>
void dot_bytes(Totals& total, Words unsigned_bytes, Words signed_bytes) {
  for (unsigned lane = 0; lane < sizeof total / 4; ++lane) {
    for (int shift = 0; shift < 32; shift += 8)
      total[lane] += (unsigned char)(unsigned_bytes[lane] >> shift) * (signed char)(signed_bytes[lane] >> shift);
  }
}

namespace stand_ins {

union Tile {
  signed char bytes[16][64];
  unsigned short halves[16][32];
  int integers[16][16];
  float reals[16][16];
};

// The key of each thread's tiles, which it has only between configuring and releasing them.
extern "C" int pthread_key_create(unsigned*, void (*)(void*));
extern "C" int pthread_setspecific(unsigned, const void*);
extern "C" void* pthread_getspecific(unsigned);
static unsigned key;
__attribute__((constructor)) static void make_key() { pthread_key_create(&key, nullptr); }
static Tile* tiles() { return static_cast<Tile*>(pthread_getspecific(key)); }

static float widened(unsigned bits) { return __builtin_bit_cast(float, bits << 16); }

}  // namespace stand_ins

inline void configure_tiles() { stand_ins::pthread_setspecific(stand_ins::key, __builtin_calloc(8, 1024)); }

inline void release_tiles() {
  __builtin_free(stand_ins::tiles());
  stand_ins::pthread_setspecific(stand_ins::key, nullptr);
}

template <int kTile>
void zero_tile() {
  stand_ins::tiles()[kTile] = {};
}

template <int kTile>
void load_tile(const void* address, long row_bytes) {
  for (int row = 0; row < 16; ++row)
    __builtin_memcpy(stand_ins::tiles()[kTile].bytes[row], static_cast<const char*>(address) + row * row_bytes, 64);
}

template <int kTile>
void stream_tile(const void* address, long row_bytes) {
  load_tile<kTile>(address, row_bytes);
}

template <int kTile>
void store_tile(void* address, long row_bytes) {
  for (int row = 0; row < 16; ++row)
    __builtin_memcpy(static_cast<char*>(address) + row * row_bytes, stand_ins::tiles()[kTile].bytes[row], 64);
}

template <int kElementBytes, int kTotal, int kA, int kB>
void multiply_tiles() {
  stand_ins::Tile &total = stand_ins::tiles()[kTotal], &a = stand_ins::tiles()[kA], &b = stand_ins::tiles()[kB];
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 16; ++column) {
      if constexpr (kElementBytes == 1) {
        for (int k = 0; k < 64; ++k)
          total.integers[row][column] += a.bytes[row][k] * b.bytes[k / 4][4 * column + k % 4];
      } else {
        for (int k = 0; k < 32; ++k)
          total.reals[row][column] +=
              stand_ins::widened(a.halves[row][k]) * stand_ins::widened(b.halves[k / 2][2 * column + k % 2]);
      }
    }
  }
}
