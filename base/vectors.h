// Compiles a loop again for the wider vectors of recent x86 processors, and picks one when it runs. The project's
// flags forbid contraction, so all give the same bits.
#pragma once

namespace remat::internal {

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
template <class Body>
[[gnu::target("avx2,fma"), gnu::flatten]] auto with_avx2(const Body& body) {
  return body();
}

template <class Body>
[[gnu::target("avx512bw,avx512vl,avx512dq,fma"), gnu::flatten]] auto with_avx512(const Body& body) {
  return body();
}
#endif

// Not inlined, so that no arithmetic can move across a change of the floating-point environment.
template <class Body>
[[gnu::noinline]] auto with_widest_vectors(const Body& body) {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    return with_avx512(body);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return with_avx2(body);
#endif
  return body();
}

}  // namespace remat::internal
