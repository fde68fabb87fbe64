// The threads of one call. The caller runs the call's code, and the others help with its loops.
//
// There are no barriers: a loop ends when its tasks are done, whichever threads did them.
#pragma once
#include "simd.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
// Python mirrors some structs with ctypes. A test compares its sizes with the ones published here.
#define EXPORT_SIZE(Struct) EXPORT const Index size_of_##Struct = sizeof(Struct)

enum Status { DONE, OUT_OF_MEMORY, BAD_INDEX };

// Work is counted in the time of one multiply-add of a product. Less than this is not shared.
constexpr Index SMALLEST_SHARED_WORK = 1 << 19;

// A reference to a lambda, which must outlive it.
template <class... Arguments>
struct Callback {
  void (*call)(const void*, Arguments...) = nullptr;
  const void* lambda = nullptr;

  template <class Lambda>
  static Callback to(const Lambda& lambda) {
    return {[](const void* self, Arguments... all) { (*(const Lambda*)self)(all...); }, &lambda};
  }
  void operator()(Arguments... all) const { call(lambda, all...); }
};

class Board;  // where a loop's tasks are posted
using Task = Callback<Index /*index*/, Index /*member*/, Index /*direction*/>;
void share(Board&, Index count, Task);
void with_helpers(Index threads, Callback<Board*>);

// The thread that runs a task.
struct Member {
  char* scratch;
  Index direction;  // its next task is likely to be this far on: 1 or -1
};

// What `Team::take` uses of the shared memory.
constexpr Index floats_bytes(Index count) { return round_up(count * sizeof(float), 64); }

struct Team {
  Board* board;  // null if the caller works alone
  Index size;
  char *shared, *scratches;
  Index scratch_bytes;

  static Team alone() { return {nullptr, 1}; }

  // Takes floats from the start of the shared memory, for as long as this copy of the team lives.
  float* take(Index count) {
    shared += floats_bytes(count);
    return (float*)(shared - floats_bytes(count));
  }
  Rows take(Index rows, Index width) { return {take(rows * stride(width)), stride(width)}; }

  // Calls `body(index, member)` for each index below `count`. `work` is that of them all.
  template <class Body>
  void for_each(Index count, Index work, Body body) const {
    auto task = [&](Index index, Index member, Index direction) {
      body(index, Member{scratches + member * scratch_bytes, direction});
    };
    if (board && count > 1 && work >= SMALLEST_SHARED_WORK)
      return share(*board, count, Task::to(task));
    for (Index index = 0; index < count; ++index) task(index, 0, 1);
  }

  // Calls `body(row)` for a pass over rows of `width` floats.
  template <class Body>
  void for_rows(Index rows, Index width, Body body) const {
    constexpr Index AT_ONCE = 4;
    for_each(ceil_div(rows, AT_ONCE), 32 * rows * width, [&](Index task, Member) {
      for (Index row = task * AT_ONCE; row < std::min(rows, (task + 1) * AT_ONCE); ++row) body(row);
    });
  }
};

struct Needs {
  Index threads;
  Index work;  // of a typical loop
  Index scratch_bytes = 0;
  Index shared_bytes = 0;
};

// Memory that the calling thread keeps between calls, since fresh pages are slow.
char* workspace(Index bytes);

template <class Job>
Status run(Needs needs, Job job) {
  Index threads = needs.work < SMALLEST_SHARED_WORK ? 1 : std::max<Index>(needs.threads, 1);
  Index shared = round_up(needs.shared_bytes, 64), scratch = round_up(needs.scratch_bytes, 64);
  char* memory = workspace(shared + threads * scratch + 64);
  if (!memory) return OUT_OF_MEMORY;
  auto lead = [&](Board* board) { job(Team{board, threads, memory, memory + shared, scratch}); };
  threads > 1 ? with_helpers(threads, Callback<Board*>::to(lead)) : lead(nullptr);
  return DONE;
}
