#pragma once

/// The places after a sorted list's own, which let it move whole vectors.
constexpr int kListPadding = 16;
