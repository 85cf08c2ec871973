// Automatic fusion. While it is on, a plain op does not run, but joins its thread's queue, and its result has no memory
// yet. Other kernels and the host reach memory through `view_of`, which flushes the queue if a queued op reads or
// writes that memory. The queue is also flushed when it holds 128 ops, when it alone keeps more memory alive than its
// results would take, and when the Fusion scope ends. A flush has these steps:
//
//   slices.cpp                     cuts the ops next to a `cat` or a `chunk` into its slices
//   graph.cpp                      finds which ops depend on which, and drops those whose results nobody can read
//   groups.cpp, strides.cpp        merges ops whose dependencies are elementwise into groups
//   recompute.cpp, donations.cpp   leaves cheap results to be recomputed, and lets others overwrite dead inputs
//   kernel.cpp                     turns each group into a program, as `fuse` does a lambda
//
// The CPU interprets that program (cpu/fused_steps.h), and a GPU compiles it (expr/fused_source.h).
//
// Fusion works on memory, below autograd. A queued op names strided parts of buffers, so views, `cat`, writes in place
// and backward need no rules of their own, and a model may branch as it likes.
//
// Which ops share a kernel depends on which tensors are still alive, and that differs between a first call, a recording
// and a resumed run. So no bit may depend on the grouping: a fused kernel rounds after each op, and it and the built-in
// elementwise kernels are compiled without FMA contraction. Sums down columns are not fused, since their order would
// have to be the same in both.
#pragma once

#include "op.h"

namespace flashgrad::detail::fusion {

/// What the innermost Fusion on this thread says, if there is one.
std::optional<bool>& mode();
inline bool is_on() { return mode().value_or(false); }

/// Queues the op, or runs it if fusion is off.
void submit(const Op& op);

/// Runs the queued ops of any thread that read or write the memory, and returns its address.
char* settle(Memory& memory);

/// Runs all that this thread has queued.
void flush();
/// `flush` for use while another exception is propagating. Whoever needs a result that failed gets its error then.
void flush_quietly() noexcept;
/// For a graph's replay, which reads and writes memory with no call of `settle`.
void flush_every_thread();

}  // namespace flashgrad::detail::fusion
