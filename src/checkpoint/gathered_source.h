#pragma once

#include <memory>
#include <string>

#include "base/byte_source.h"
#include "checkpoint/scattered_matrix.h"

namespace cleave {

// The matrix as rows of blocks, which are put together as they are read.
std::shared_ptr<const ByteSource> gathered_source(std::string name, ScatteredMatrix matrix);

}  // namespace cleave
