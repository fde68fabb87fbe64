// The threads that share one call. They are those of torch's own OpenMP pool.
#pragma once
#include "simd.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

enum Status { DONE, OUT_OF_MEMORY, BAD_INDEX };

// Wheels of torch bring their own runtime under names of their own, and a second runtime's threads
// would spin against the first's. So none is linked: Python finds these entry points in torch's.
struct OpenMP {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);
  void (*barrier)();
  int (*thread_number)();
  int (*thread_count)();
};
extern OpenMP openmp;

struct Range {
  Index first, end;
};

struct Team {
  Index member, size;
  char* shared;
  char* scratch;  // this member's own

  void barrier() const {
    if (size > 1) openmp.barrier();
  }
  Range share(Index tasks) const { return {tasks * member / size, tasks * (member + 1) / size}; }
  Team alone() const { return {0, 1, shared, scratch}; }
};

struct Needs {
  Index threads;
  Index work;  // between two barriers, in the time of one multiply-add of a product
  Index scratch_bytes = 0;
  Index shared_bytes = 0;
};

// Memory that the calling thread keeps between calls, since fresh pages are slow.
char* workspace(Index bytes);

template <class Job>
Status run(Needs needs, Job job) {
  constexpr Index SMALLEST_SHARED_WORK = 1 << 19;
  // All threads or one: libgomp ends the threads that a smaller team leaves out.
  Index threads = needs.work < SMALLEST_SHARED_WORK ? 1 : needs.threads;
  Index shared = round_up(needs.shared_bytes, 64), scratch = round_up(needs.scratch_bytes, 64);
  char* memory = workspace(shared + threads * scratch + 64);
  if (!memory) return OUT_OF_MEMORY;
  auto join = [&] {
    Index member = threads > 1 ? openmp.thread_number() : 0;
    Index size = threads > 1 ? openmp.thread_count() : 1;
    job(Team{member, size, memory, memory + shared + member * scratch});
  };
  if (threads > 1)
    openmp.parallel([](void* call) { (*static_cast<decltype(join)*>(call))(); }, &join, threads, 0);
  else
    join();
  return DONE;
}
