#pragma once

// The sizes that the kernels in sort.cuh and their schedule share.

constexpr int kSortThreads = 512;
constexpr int kSortWarps = kSortThreads / 32;
constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;

/// A count of each digit for each warp, and then a total for each warp.
constexpr int kSortSharedWords = kSortWarps * kDigits + kSortWarps;
