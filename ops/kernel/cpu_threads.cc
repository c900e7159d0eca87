#include <remat/ops/kernel/cpu_threads.h>

#include <algorithm>
#include <cfenv>
#include <limits>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace remat::internal {
namespace {

#ifdef _OPENMP
int thread_limit() { return omp_get_max_threads(); }
void set_thread_limit(int count) { omp_set_num_threads(count); }
#else
int thread_limit() { return 1; }
void set_thread_limit(int /*count*/) {}
#endif

}  // namespace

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

int cpu_thread_limit() { return thread_limit(); }
void limit_cpu_threads(int count) { set_thread_limit(std::min(count, thread_limit())); }

CpuThreadsScope::CpuThreadsScope(int count) : threads_before_(thread_limit()) { set_thread_limit(count); }
CpuThreadsScope::~CpuThreadsScope() { set_thread_limit(threads_before_); }

bool cpu_follows_ieee() {
  const volatile float subnormal = std::numeric_limits<float>::denorm_min();
  return std::fegetround() == FE_TONEAREST && subnormal + subnormal != 0;
}

}  // namespace remat::internal
