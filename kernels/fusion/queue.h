// Automatic fusion. While it is on, a plain op does not run, but joins its thread's queue. When another kernel or the
// host needs memory that a queued op reads or writes, the queue is flushed: its ops are grouped, and each group runs as
// one kernel that writes only the results which someone still holds.
#pragma once

#include "op.h"

namespace flashgrad::detail::fusion {

/// What the innermost Fusion on this thread says, if there is one.
std::optional<bool>& mode();
inline bool is_on() { return mode().value_or(false); }

/// Queues the op, or runs it if fusion is off.
void submit(const Op& op);

/// The memory's address, once no queued op of any thread has anything left to do with it.
char* settle(Memory& memory);

/// Runs all that this thread has queued.
void flush();
/// The same while another exception is on its way. Whoever needs a result that failed meets the error again.
void flush_quietly() noexcept;
/// For a graph's replay, which reads and writes memory with no call of `settle`.
void flush_every_thread();

}  // namespace flashgrad::detail::fusion
