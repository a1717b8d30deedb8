#pragma once

// Loads and stores of the first `count` lanes, `stride` elements apart. None touches memory past those lanes.

#include "backends/cpu/kernel/vector.hpp"

#include "backends/common/kernel/formats.hpp"

// These two are the slow way, kept out of line so that they cost no compile time at each use.
template <class T>
__attribute__((noinline)) void read_lanes(V<T>& x, const T* address, i64 stride, int count) {
  x = V<T>(0);
  for (int lane = 0; lane < count; ++lane) x.lanes[lane] = address[lane * stride];
}

template <class T>
__attribute__((noinline)) void write_lanes(T* address, i64 stride, int count, const V<T>& x) {
  for (int lane = 0; lane < count; ++lane) address[lane * stride] = x.lanes[lane];
}

template <class S>
FN V<Held<S>> load(const Stored<S>* address, i64 stride = 1, int count = kLanes) {
  using Vector = V<Stored<S>>;
  if (__builtin_constant_p(stride) && stride == 0) return widen<S>(Vector(*address));
  if (stride == 1 && count == kLanes)
    return widen<S>(Vector(typename Vector::Native(*(const typename Vector::Unaligned*)address)));
  Vector stored;
  read_lanes(stored, address, stride, count);
  return widen<S>(stored);
}

template <class S>
FN V<Held<S>> gather(const Stored<S>* address, i64 stride, int count, V<i64> offsets) {
  return widen<S>(
      each_lane<Stored<S>>([&](int lane) { return lane < count ? address[lane * stride + offsets.lanes[lane]] : 0; }));
}

template <class S, class T>
FN void store(Stored<S>* address, i64 stride, int count, V<T> x) {
  using Vector = V<Stored<S>>;
  if (stride == 1 && count == kLanes) {
    *(typename Vector::Unaligned*)address = narrow<S>(x).lanes;
  } else {
    write_lanes(address, stride, count, narrow<S>(x));
  }
}

template <class S, class T>
FN void store_when(Stored<S>* address, i64 stride, int count, V<T> x, V<bool> chosen) {
  if (across_lanes(chosen, [](V<bool> a, V<bool> b) { return a | b; }).lanes[0] == 0) return;
  for (int lane = 0; lane < count; ++lane) {
    if (chosen.lanes[lane] != 0) address[lane * stride] = narrow<S>(x).lanes[lane];
  }
}

FN V<i64> iota(i64 first, i64 step) { return V<i64>(first) + cast<i64>(lane_numbers()) * V<i64>(step); }
