#pragma once

namespace lockstep {

inline constexpr int kExitDone = 0;
inline constexpr int kExitFailed = 1;
inline constexpr int kExitUsage = 2;
inline constexpr int kExitSomeRequestsFailed = 3;
inline constexpr int kExitStopped = 4;  // By a signal.

}  // namespace lockstep
