#pragma once

#include <cstddef>

#include "device/cpu/packed_form.h"

// Between stored rows and the panels of packed_form.h.
namespace cleave::cpu {

size_t packed_panel_bytes(DType dtype, int cols);

// `panel` starts out as zeros, and its padding stays so.
void pack_panel(DType dtype, const std::byte* stored, int rows, int cols, std::byte* panel);

void unpack_panel_row(DType dtype, const std::byte* panel, int row, int cols, float* out);

}  // namespace cleave::cpu
