//===- Profile.h - Where the time of one call goes ------------------------===//

#ifndef AUTOCHUNK_TOOLS_AUTOCHUNK_RUN_PROFILE_H
#define AUTOCHUNK_TOOLS_AUTOCHUNK_RUN_PROFILE_H

#include "Runner.h"
#include "Runtime/Backend/Backend.h"

namespace autochunk::run {

/// The total for each operation of each module, costliest first.
Results summarize(const rt::Profile &profile);

/// Chrome's trace event format, which Perfetto opens.
Results toTrace(const rt::Profile &profile, const std::string &device);

/// How long the steps stood still for transfers.
double getWaitingSeconds(const rt::Profile &profile);

} // namespace autochunk::run

#endif // AUTOCHUNK_TOOLS_AUTOCHUNK_RUN_PROFILE_H
