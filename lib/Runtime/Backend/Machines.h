//===- Machines.h - The description of this machine -----------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_BACKEND_MACHINES_H
#define AUTOCHUNK_LIB_RUNTIME_BACKEND_MACHINES_H

#include "Backend.h"

namespace autochunk::rt {

/// The defaults for the CPU. A GPU is measured when the disk cache has nothing
/// recent for its kind and that of the host.
Machine describeMachine(Device device, int index);

/// What the cache has for `kind`, or else what `measure` finds. Plans are
/// cached by their machine, so rates are rounded, and one that has hardly
/// changed since the last measurement stays as it was.
Machine recallOrMeasure(const std::string &kind,
                        const std::function<Measurement()> &measure);

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_BACKEND_MACHINES_H
