#pragma once

#include <mutex>

/// A forked child has only the thread that forked, so a lock that another thread held would stay locked there. `fork`
/// therefore waits for the mutexes here. Hold them briefly, and never while a compiler or a user's code runs.
namespace postlude {

/// Guards what a process sets up once: its tables of kernels, devices and warnings, and the loading of libraries.
/// A function's `static` has a hidden lock too, so one that is slow to initialise is declared under this mutex.
std::recursive_mutex& setup_mutex();

/// Guards the signatures that each `Fused` remembers. It is separate so that a warm call never waits for set-up.
/// Take no other lock while holding it.
std::mutex& memo_mutex();

/// How many forks lie between the process that loaded Postlude and this one.
int fork_depth();

}  // namespace postlude
