#pragma once

// Adds a tile's part of a reduction to its total. CUTLASS's own atomics have no minimum or product, and lose NaNs.

namespace postlude_atomics {

template <class Operation>
struct Combine {
  __device__ __forceinline__ void operator()(float* total, float term) const {
    if constexpr (Operation::kAdds) {
      atomicAdd(total, term);
    } else {
      auto* const word = reinterpret_cast<unsigned*>(total);
      for (unsigned seen = *const_cast<volatile unsigned*>(word);;) {
        const unsigned wanted = __float_as_uint(Operation::apply(__uint_as_float(seen), term));
        const unsigned found = wanted == seen ? seen : atomicCAS(word, seen, wanted);
        if (found == seen) return;
        seen = found;
      }
    }
  }
};

template <class Operation>
struct Atomically {
  template <class>
  using Functor = Combine<Operation>;
};

}  // namespace postlude_atomics

template <class Operation>
struct cutlass::is_atomic<postlude_atomics::Combine<Operation>> : cutlass::platform::true_type {};
