// For NVRTC alone: what a generated kernel calls.
namespace remat::internal {

template <class T>
__device__ __forceinline__ T from_words(const uint64_t* words) {
  T value;
  memcpy(&value, words, sizeof value);
  return value;
}

// What writing the value as a T and reading it again would give.
template <class T, class Wide>
__device__ __forceinline__ Compute<T> rounded(Wide value) {
#if __CUDA_ARCH__ >= 800
  // Beside a zero, a bfloat16 is already the float.
  if constexpr (std::is_same_v<T, BFloat16>) {
    uint32_t bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(static_cast<float>(value)), "f"(0.F));
    return float_with_bits(bits);
  }
#endif
  return widen(narrow<T>(value));
}

// The pack of elements that a thread takes. `Index` is 32 bits wide wherever that is enough.
template <class Index, int kRank, int kWidth>
class Cursor {
 public:
  __device__ __forceinline__ explicit Cursor(const uint64_t* words) {
    Index index = (static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x) * kWidth;
    is_inside_ = index < static_cast<Index>(words[0]);
#pragma unroll
    for (int dim = kRank - 1; dim > 0; --dim) {
      const auto size = static_cast<Index>(words[2 * dim - 1]);
      // The product with the reciprocal is exact for numbers of 32 bits (Lemire, Kaser and Kurz, 2019).
      const Index quotient = sizeof(Index) == 4 ? __umul64hi(index, words[2 * dim]) : index / size;
      coordinates_[dim] = index - quotient * size;
      index = quotient;
    }
    coordinates_[0] = index;
#if __CUDA_ARCH__ >= 900
    // The kernel may have started while the one before it ends.
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }

  __device__ __forceinline__ bool is_inside() const { return is_inside_; }

  template <class T, bool kRepeats>
  __device__ __forceinline__ Pack<T, kWidth> load(const uint64_t* words) const {
    const T* const at = in_global_memory<T>(words);
    if constexpr (!kRepeats) return load_pack<kWidth>(at);
    Pack<T, kWidth> pack;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) pack[lane] = *at;
    return pack;
  }

  template <class T>
  __device__ __forceinline__ void store(const uint64_t* words, const Pack<T, kWidth>& pack) const {
    store_pack(in_global_memory<T>(words), pack);
  }

  __device__ __forceinline__ Array<uint32_t, kWidth> draw(const uint64_t* words) const {
    const Index place = static_cast<Index>(words[0]) + offset(words);
    const RandomWords drawn = philox(from_words<RngState>(words + 1 + kRank), place / kShortLanes);
    const int first = place % kShortLanes / kWidth * kWidth;
    Array<uint32_t, kWidth> bits;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) bits[lane] = short_lane(drawn, first + lane);
    return bits;
  }

 private:
  __device__ __forceinline__ Index offset(const uint64_t* words) const {
    Index sum = 0;
#pragma unroll
    for (int dim = 0; dim < kRank; ++dim) sum += coordinates_[dim] * static_cast<Index>(words[1 + dim]);
    return sum;
  }

  template <class T>
  __device__ __forceinline__ T* in_global_memory(const uint64_t* words) const {
    return static_cast<T*>(__cvta_global_to_generic(words[0])) + offset(words);
  }

  Index coordinates_[kRank];
  bool is_inside_;
};

}  // namespace remat::internal
