#pragma once

// Loads and stores of the first `count` lanes, `stride` elements apart. None touches memory past those lanes.

#include "backends/cpu/kernel/shortcuts.hpp"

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

template <class T>
FN V<T> load_whole(const void* address) {
  return typename V<T>::Native(*(const typename V<T>::Unaligned*)address);
}

template <class T>
FN void store_whole(void* address, V<T> x) {
  *(typename V<T>::Unaligned*)address = x.lanes;
}

template <class S>
FN V<Held<S>> load(const Stored<S>* address, i64 stride = 1, int count = kLanes) {
  using Vector = V<Stored<S>>;
  if (__builtin_constant_p(stride) && stride == 0) return widen<S>(Vector(*address));
  if (stride == 1 && count == kLanes) return widen<S>(load_whole<Stored<S>>(address));
  Vector stored;
  if (stride != 1 || !load_bytes(stored, address, count * sizeof *address)) {
    Vector in_memory;
    read_lanes(in_memory, address, stride, count);
    stored = in_memory;
  }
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
  const Vector stored = narrow<S>(x);
  if (stride == 1 && count == kLanes) {
    store_whole(address, stored);
  } else if (stride != 1 || !store_bytes(address, count * sizeof *address, stored)) {
    write_lanes(address, stride, count, Vector(stored));
  }
}

template <class S, class T>
FN void store_when(Stored<S>* address, i64 stride, int count, V<T> x, V<bool> chosen) {
  if (!any(chosen)) return;
  for (int lane = 0; lane < count; ++lane) {
    if (chosen.lanes[lane] != 0) address[lane * stride] = narrow<S>(x).lanes[lane];
  }
}

FN V<i64> iota(i64 first, i64 step) { return V<i64>(first) + cast<i64>(lane_numbers()) * V<i64>(step); }
