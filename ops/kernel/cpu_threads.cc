#include <remat/ops/kernel/cpu_threads.h>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace remat::internal {

void for_each_share(int64_t count, [[maybe_unused]] int64_t work, absl::FunctionRef<void(int64_t, int64_t)> run) {
#ifdef _OPENMP
  if (work >= kParallelWork) {
#pragma omp parallel
    {
      const int64_t thread = omp_get_thread_num();
      const int64_t threads = omp_get_num_threads();
      run(count * thread / threads, count * (thread + 1) / threads);
    }
    return;
  }
#endif
  run(0, count);
}

}  // namespace remat::internal
