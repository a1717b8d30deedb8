#pragma once

/// The number that a field's bits stand for.
enum class Encoding { unsigned_integer, signed_integer, e4m3, e5m2, table };
