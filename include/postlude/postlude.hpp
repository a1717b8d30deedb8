#pragma once

#include "postlude/error.hpp"
#include "postlude/fused.hpp"
#include "postlude/loops.hpp"
#include "postlude/tensor.hpp"
#include "postlude/value.hpp"
