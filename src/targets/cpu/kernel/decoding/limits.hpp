#pragma once

/// What a thread sets aside for factors and decoded values. Each mainloop checks that its own fit.
constexpr int kDecodingScratchBytes = 1 << 20;

/// A weight's lanes run along the columns only if a tile's columns are at most this far apart, since those in between
/// are decoded too.
constexpr int kMostColumnStride = 16;

/// The most fields in one *unit*, which is the piece of a row that a mainloop decodes at a time.
constexpr int kLongestUnit = 256;
