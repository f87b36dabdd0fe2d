// A 1x1 convolution of one or two pixels, such as a classifier's, as dot products along the rows of
// the filter. Reading the filter bounds it, so that is read once, in order, and never packed.
#pragma once

#include "common/backend.h"

namespace pykernels::cpu {

bool suits_dots(const ConvTask& task);
void run_dots(const ConvTask& task, Context& context);

}  // namespace pykernels::cpu
