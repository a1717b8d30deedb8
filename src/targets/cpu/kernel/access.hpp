#pragma once

// Loads and stores of the first `count` lanes, `stride` elements apart. None touches memory past those lanes.

#include "targets/cpu/kernel/widen.hpp"

// The lane-by-lane fallbacks for a load and a store. They are out of line, so that each use costs no compile time.
template <class T>
__attribute__((noinline)) void read_lanes(T* lanes, const T* address, i64 stride, int count) {
  store_whole(lanes, V<T>(0));
  for (int lane = 0; lane < count; ++lane) lanes[lane] = address[lane * stride];
}

template <class T>
__attribute__((noinline)) void write_lanes(T* address, i64 stride, int count, const T* lanes) {
  for (int lane = 0; lane < count; ++lane) address[lane * stride] = lanes[lane];
}

template <class S>
FN V<ComputeType<S>> load(const Stored<S>* address, i64 stride = 1, int count = kLanes) {
  using T = Stored<S>;
  if (__builtin_constant_p(stride) && stride == 0) return widen<S>(V<T>(*address));
  if (stride == 1 && count == kLanes) return widen<S>(load_whole<T>(address));
  V<T> stored;
  if (stride != 1 || !load_bytes(stored, address, count * sizeof(T))) {
    T lanes[kLanes];
    read_lanes(lanes, address, stride, count);
    stored = load_whole<T>(lanes);
  }
  return widen<S>(stored);
}

template <class S>
FN V<ComputeType<S>> gather(const Stored<S>* address, i64 stride, int count, V<i64> offsets) {
  return widen<S>(
      each_lane<Stored<S>>([&](int lane) { return lane < count ? address[lane * stride + offsets[lane]] : 0; }));
}

template <class S, class T>
FN void store(Stored<S>* address, i64 stride, int count, V<T> x) {
  const V<Stored<S>> stored = narrow<S>(x);
  if (stride == 1 && count == kLanes) {
    store_whole(address, stored);
  } else if (__builtin_constant_p(count) && count == 1) {
    *address = stored[0];
  } else if (stride != 1 || !store_bytes(address, count * sizeof *address, stored)) {
    Stored<S> lanes[kLanes];
    store_whole(lanes, stored);
    write_lanes(address, stride, count, lanes);
  }
}

template <class S, class T>
FN void store_when(Stored<S>* address, i64 stride, int count, V<T> x, V<bool> chosen) {
  if (__builtin_expect(!any(chosen), 1)) return;
  for (int lane = 0; lane < count; ++lane) {
    if (chosen[lane] != 0) address[lane * stride] = narrow<S>(x)[lane];
  }
}

template <class S, class T>
FN void scatter(Stored<S>* address, i64 stride, int count, V<T> x, V<bool> chosen, V<i64> offsets) {
  const V<Stored<S>> stored = narrow<S>(x);
  for (int lane = 0; lane < count; ++lane) {
    if (chosen[lane] != 0) address[lane * stride + offsets[lane]] = stored[lane];
  }
}

/// Returns `holds`. If that is false in one of the first `count` lanes, it fills in the thread's `FaultRecord`.
FN V<bool> check(V<i64> index, V<bool> holds, int count, char* record, i64 fault) {
  if (__builtin_expect(!any(holds ^ V<bool>(true)), 1)) return holds;
  i64* const fields = reinterpret_cast<i64*>(record);
  for (int lane = 0; lane < count && fields[0] == 0; ++lane) {
    if (holds[lane] == 0) fields[0] = fault, fields[1] = index[lane];
  }
  return holds;
}

/// The greatest of the first `count` lanes.
FN i64 greatest_lane(V<i64> x, int count) {
  i64 greatest = x[0];
  for (int lane = 1; lane < count; ++lane) greatest = x[lane] > greatest ? x[lane] : greatest;
  return greatest;
}

FN V<i64> iota(i64 first, i64 step) { return V<i64>(first) + lane_numbers<i64>() * V<i64>(step); }
