#include "team.h"

#include <cstdlib>

OpenMP openmp;

EXPORT Status use_openmp(const OpenMP* entry_points) {
  openmp = *entry_points;
  return DONE;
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
