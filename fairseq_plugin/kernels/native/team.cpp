// Work stealing. Each thread starts on its own run of a loop's tasks, so it reads the same weights
// at every step, and then takes from the ends of the others' runs.
#include "team.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

// A thread waits this long before it sleeps, which frees its core for one that was preempted.
constexpr microseconds SPIN{200};
// A helper offers its core to other programs this often. It then loses the core between two tasks,
// where nobody waits for it, and not at the end of its time slice, in the middle of one.
constexpr microseconds TURN{1000};

// A number that threads can wait on.
struct alignas(64) Signal {
  std::atomic<uint32_t> value{0}, sleepers{0};

  void wait_while(uint32_t old) {
    for (auto end = Clock::now() + SPIN; value == old && Clock::now() < end;) _mm_pause();
    if (value != old) return;
    ++sleepers;
    while (value == old) syscall(SYS_futex, &value, FUTEX_WAIT_PRIVATE, old, nullptr);
    --sleepers;
  }

  void add(uint32_t amount) {
    value += amount;
    if (sleepers) syscall(SYS_futex, &value, FUTEX_WAKE_PRIVATE, INT_MAX);
  }
};

// The tasks of one thread's run that nobody has taken yet.
struct alignas(64) Queue {
  struct Span {
    uint32_t first, end;
  };
  alignas(8) std::atomic<Span> span{Span{}};

  // Returns -1 if there are none.
  Index take(bool from_front) {
    for (Span old = span; old.first < old.end;) {
      Span rest = {old.first + from_front, old.end - !from_front};
      if (span.compare_exchange_weak(old, rest)) return from_front ? old.first : rest.end;
    }
    return -1;
  }
};

class Board {
 public:
  const Index size;

  explicit Board(Index size) : size(size), queues(size) {}

  void share(Index count, Task posted) {
    task = posted;
    unfinished.value = count;
    for (Index i = 0; i < size; ++i)
      queues[i].span = {uint32_t(count * i / size), uint32_t(count * (i + 1) / size)};
    loops.add(1);
    work(0, Clock::time_point::max());
    while (uint32_t left = unfinished.value) unfinished.wait_while(left);
  }

  void help(Index member) {
    auto turn_end = Clock::now() + TURN;
    for (uint32_t seen = loops.value; !is_closed; seen = loops.value) {
      if (work(member, turn_end)) {
        loops.wait_while(seen);
      } else {
        sched_yield();
        turn_end = Clock::now() + TURN;
      }
    }
  }

  void close() {
    is_closed = true;
    loops.add(1);
  }

 private:
  // Returns whether the tasks ran out before the time did. A helper may be late, and find those of
  // a later loop. That is safe: it reads `task` only while it holds an index, which keeps it
  // posted.
  bool work(Index member, Clock::time_point deadline) {
    uint32_t done = 0;
    Index emptied = 0;
    while (emptied < size && (member == 0 || Clock::now() < deadline)) {
      Index index = queues[(member + emptied) % size].take(emptied == 0);
      if (index < 0) {
        ++emptied;
      } else {
        task(index, member, emptied ? -1 : 1);
        ++done;
      }
    }
    if (done) unfinished.add(-done);
    return emptied == size;
  }

  std::vector<Queue> queues;
  Task task;
  Signal loops, unfinished;
  std::atomic<bool> is_closed{false};
};

void share(Board& board, Index count, Task task) { board.share(count, task); }

// Our own helpers, which stay between calls. Callers take turns with them.
class Pool {
 public:
  void lead(Index threads, Callback<Board*> job) {
    std::lock_guard guard(lock);
    if (!board || board->size != threads) start(threads);
    job(board.get());
  }

 private:
  struct Helper {
    std::shared_ptr<Board> board;
    Index member;
  };

  static void* help(void* argument) {
    std::unique_ptr<Helper> helper(static_cast<Helper*>(argument));
    pthread_setname_np(pthread_self(), "fairseq-plugin");
    helper->board->help(helper->member);
    return nullptr;
  }

  void start(Index threads) {
    if (board) board->close();
    board = std::make_shared<Board>(threads);
    for (Index member = 1; member < threads; ++member) {
      auto* helper = new Helper{board, member};
      pthread_t thread;
      if (pthread_create(&thread, nullptr, help, helper) == 0)
        pthread_detach(thread);
      else
        delete helper;  // the others take its tasks
    }
  }

  std::mutex lock;
  std::shared_ptr<Board> board;
};

// It is never destroyed, since a daemon thread may be in a call when the process exits.
static Pool* pool = new Pool;

// Wheels of torch bring an OpenMP runtime under names of their own. So none is linked, and Python
// finds these entry points in torch's.
static struct OpenMP {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*most_threads)();
} openmp;

EXPORT Status use_openmp(const OpenMP* entry_points) {
  openmp = *entry_points;
  // A forked child has none of the helpers, and the lock may be held by a thread that it lacks.
  return pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }) ? OUT_OF_MEMORY : DONE;
}

// torch's threads spin for milliseconds after each of its operations. While the caller has them,
// ours would compete with them for the cores, so they are the helpers. See threads.py.
void with_helpers(Index threads, Callback<Board*> job) {
  if (openmp.most_threads() == 1) return pool->lead(threads, job);
  Board board(threads);
  auto join = [&] {
    if (Index member = openmp.thread_number()) return board.help(member);
    job(&board);
    board.close();
  };
  openmp.parallel([](void* call) { (*static_cast<decltype(join)*>(call))(); }, &join, threads, 0);
}

char* workspace(Index bytes) {
  thread_local struct Kept {
    void* data = nullptr;
    Index bytes = 0;
    ~Kept() { std::free(data); }
  } kept;
  if (bytes > kept.bytes) {
    std::free(kept.data);
    kept.data = std::aligned_alloc(64, bytes);
    kept.bytes = kept.data ? bytes : 0;
  }
  return static_cast<char*>(kept.data);
}
