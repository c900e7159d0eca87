#include <remat/ops/kernel/cpu_threads.h>

#include <algorithm>
#include <cfenv>
#include <limits>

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

void limit_cpu_threads([[maybe_unused]] int count) {
#ifdef _OPENMP
  omp_set_num_threads(std::min(count, omp_get_max_threads()));
#endif
}

bool cpu_follows_ieee() {
  const volatile float subnormal = std::numeric_limits<float>::denorm_min();
  return std::fegetround() == FE_TONEAREST && subnormal + subnormal != 0;
}

}  // namespace remat::internal
