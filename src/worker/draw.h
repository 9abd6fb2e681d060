#pragma once

#include "plan/sampling.h"
#include "worker/logit_row.h"

namespace cleave {

// Applies temperature, min-p, top-k and top-p, in that order, and draws the token at `position`. A token
// that ties with one that a filter keeps is kept too. Some token must be unmasked.
TokenId draw(const LogitRow& row, const Sampling& sampling, int position);

}  // namespace cleave
