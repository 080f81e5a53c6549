"""The types and device functions that generated kernels call. The source includes no header."""

THREAD_COUNT = 512
"""The threads in every block."""
WARP_SIZE = 32
SHARED_ARENA_BYTES = 38 << 10
"""With `team_scratch`, it is within the 48 KiB of static shared memory that every GPU allows."""
MAX_ERROR_VALUES = 8
HEADER_LENGTH = 2 + MAX_ERROR_VALUES
"""The int64 values of `Header`: the stop flag, the error index plus one, and the values for the error's message."""

_TYPES = r"""
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
#define INLINE __device__ __forceinline__

struct f16 {
  u16 bits;
  f16() = default;
  INLINE explicit f16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  INLINE explicit f16(double x) { asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x)); }
  INLINE explicit operator float() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
};
INLINE u64 add_and_release(u64* p, u64 x) {
  u64 old; asm volatile("atom.add.release.gpu.u64 %0, [%1], %2;" : "=l"(old) : "l"(p), "l"(x) : "memory"); return old;
}
INLINE u64 load_and_acquire(u64* p) {
  u64 x; asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(x) : "l"(p) : "memory"); return x;
}
INLINE i64 read_clock() { i64 x; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(x)); return x; }
// The exponential of x <= 0. Its relative error grows with -x, but the result shrinks much faster.
INLINE float compute_decay(float x) { asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041f)); return x; }
extern "C" __device__ void cudaGraphSetConditional(u64 handle, unsigned value);
"""

_CONTROL = r"""
// In host memory, so that the host reads and writes it while the graph runs.
struct Header { i64 must_stop, error, values[MAX_ERROR_VALUES]; };
// Bit 0 of `barrier` is set once the step has failed, and its upper half counts the blocks at a grid barrier.
struct State { u64 barrier; volatile Header* header; i64 symbols[1]; };

template <class... Values> __device__ __noinline__ void fail(State* state, int error_index, Values... values) {
  if (atomicOr(&state->barrier, 1ull) & 1) return;
  i64 list[] = {0, (i64)values...};
  for (int i = 0; i < (int)sizeof...(values); i++) state->header->values[i] = list[i + 1];
  state->header->error = error_index + 1;
}
INLINE bool has_failed(State* state) { return *(volatile u64*)&state->barrier & 1; }

// Returns whether the step has failed. Then it does not wait, so any block may return without reaching a barrier.
INLINE bool synchronize_grid(State* state) {
  __syncthreads();
  u64 current = 0;
  if (threadIdx.x == 0) {
    // The increments sum to the top bit, which therefore flips when the last block arrives.
    u64 old = add_and_release(&state->barrier, (u64)(blockIdx.x ? 1 : 0x80000000u - (gridDim.x - 1)) << 32);
    do current = load_and_acquire(&state->barrier); while (!((old ^ current) >> 63) && !(current & 1));
  }
  return __syncthreads_or(current & 1);
}

// Returns whether a loop must end. Reading the host's flag takes microseconds, so that happens once in 200.
INLINE bool poll_interrupts(State* state, i64& next_poll, i64 deadline, int stop_error, int timeout_error) {
  i64 now = read_clock();
  if (now < next_poll) return false;
  next_poll = now + 200000;
  if (state->header->must_stop) fail(state, stop_error);
  if (now >= deadline) fail(state, timeout_error);
  return has_failed(state);
}

// Returns -1 for an index that is out of range.
INLINE int check_index(State* state, int error_index, i64 index, i64 size) {
  if (index >= -size && index < size) return index < 0 ? index + size : index;
  fail(state, error_index, index, size);
  return -1;
}
"""

_ARITHMETIC = r"""
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE bool is_minus_one(T x) { return (T)-1 < 0 && x == (T)-1; }
template <class T> INLINE T truncate_divide(T a, T b) { return b == 0 ? 0 : is_minus_one(b) ? (T)-(u64)a : a / b; }
template <class T> INLINE T truncate_modulo(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : a % b; }
INLINE float truncate_modulo(float a, float b) { return fmodf(a, b); }
INLINE double truncate_modulo(double a, double b) { return fmod(a, b); }
template <class T> INLINE T modulo(T a, T b) {
  T remainder = truncate_modulo(a, b);
  return remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder;
}
template <class T> INLINE T floor_divide(T a, T b) {
  return truncate_divide(a, b) - (truncate_modulo(a, b) != 0 && (a < 0) != (b < 0));
}
template <class T> INLINE T integer_power(T base, T exponent) {
  if (exponent < 0) return base == 1 || is_minus_one(base) ? (exponent & 1 ? base : 1) : 0;
  u64 result = 1;
  for (u64 factor = base, bits = exponent; bits; bits >>= 1, factor *= factor) result *= bits & 1 ? factor : 1;
  return result;
}
INLINE double compute_decay(double x) { return exp(x); }
// Neither exponential overflows. A divisor from 1 to 2 needs no special cases, which are branches.
INLINE float sigmoid(float x) { float decay = exp(-fabs(x)); return __fdividef(x < 0 ? decay : 1, 1 + decay); }
INLINE double sigmoid(double x) { double decay = exp(-fabs(x)); return (x < 0 ? decay : 1) / (1 + decay); }
INLINE u64 mix_bits(u64 bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return bits ^ bits >> 31;
}

// An element with its index. One whose index is negative follows all others.
template <class T> struct Ranked { T value; int index; };
template <bool is_descending, bool is_nan_first, class T> INLINE bool precedes(Ranked<T> a, Ranked<T> b) {
  // The bitwise operators keep it free of branches, so that a loop's loads overlap.
  bool is_a_nan = a.value != a.value, is_b_nan = b.value != b.value;
  bool is_tie = (is_a_nan & is_b_nan) | (a.value == b.value);
  bool is_better = (is_descending ? a.value > b.value : a.value < b.value) |
                   (is_nan_first ? is_a_nan & !is_b_nan : is_b_nan & !is_a_nan);
  return (b.index < 0) | ((a.index >= 0) & (is_better | (is_tie & (a.index < b.index))));
}
"""

_MEMORY = r"""
struct Pointer {
  char* address;
  template <class T> INLINE operator T*() const { return (T*)address; }
};
__shared__ __align__(16) char shared_arena[SHARED_ARENA_BYTES];

// One copy of a function's code serves all of its calls, and stays in the instruction cache.
template <auto function, class... Arguments> __device__ __noinline__ auto call_outlined(Arguments... arguments) {
  return function(arguments...);
}

template <class T, int width> struct alignas(sizeof(T) * width > 16 ? 16 : sizeof(T) * width) Vector { T at[width]; };

template <class T, int width, bool is_aligned, class Stored>
INLINE Vector<T, width> load_vector(const Stored* p, i64 stride) {
  Vector<Stored, width> stored;
  Vector<T, width> result;
  if (is_aligned) stored = *(const Vector<Stored, width>*)p;
  _Pragma("unroll") for (int i = 0; i < width; i++) result.at[i] = (T)(is_aligned ? stored.at[i] : p[i * stride]);
  return result;
}

template <class T, int width, int rows, int columns>
INLINE void accumulate_tile(T* sums, const Vector<T, width> (&a)[rows], const Vector<T, width> (&b)[columns]) {
  _Pragma("unroll") for (int k = 0; k < width; k++)
    _Pragma("unroll") for (int i = 0; i < rows * columns; i++) sums[i] += a[i / columns].at[k] * b[i % columns].at[k];
}

template <class T> INLINE i64 copy_units(void* target, const void* source, i64 byte_count, i64 first, i64 step) {
  i64 count = byte_count / sizeof(T);
  for (i64 i = first; i < count; i += step) ((T*)target)[i] = ((const T*)source)[i];
  return count * sizeof(T);
}
INLINE void copy_bytes(void* target, const void* source, i64 byte_count, int block, int block_count) {
  i64 first = (i64)block * THREAD_COUNT + threadIdx.x, step = (i64)block_count * THREAD_COUNT, done = 0;
  u64 addresses = (u64)target | (u64)source;
  if (addresses % 16 == 0 && byte_count > 4 * THREAD_COUNT) {
    done = copy_units<Vector<u32, 4>>(target, source, byte_count, first, step);
  } else if (addresses % 4 == 0) {
    done = copy_units<u32>(target, source, byte_count, first, step);
  }
  copy_units<u8>((u8*)target + done, (const u8*)source + done, byte_count - done, first, step);
}
"""

_TEAMS = r"""
// A team is the threads of a block whose indexes differ only in the bits of `mask`. All threads call these functions.
__shared__ Vector<u32, 4> team_scratch[THREAD_COUNT];

template <class T> INLINE T shuffle_xor(T value, int bit) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  _Pragma("unroll") for (u32& word : words) word = __shfl_xor_sync(~0u, word, bit);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Returns the same value to every member.
template <int mask, class T, class Combine> INLINE T reduce_team(T value, Combine combine) {
  _Pragma("unroll") for (int bit = 16; bit; bit >>= 1) if (mask & bit) value = combine(value, shuffle_xor(value, bit));
  constexpr int warps = mask & ~31;
  T* values = (T*)team_scratch;
  if constexpr (warps && (mask & 31) == 31) {  // Each lane takes the value of one warp.
    if (threadIdx.x % 32 == 0) values[threadIdx.x / 32] = value;
    __syncthreads();
    value = reduce_team<warps / 32>(values[(threadIdx.x & ~warps) / 32 | threadIdx.x & warps / 32], combine);
    __syncthreads();
  } else if constexpr (warps != 0) {
    values[threadIdx.x] = value;
    __syncthreads();
    int first = threadIdx.x & ~warps;
    value = values[first];
    _Pragma("unroll") for (int warp = 32; warp <= warps; warp += 32) {
      if ((warp & warps) == warp) value = combine(value, values[first + warp]);
    }
    __syncthreads();
  }
  return value;
}

// Sums `count` values over the team. Each shuffle halves the values that a member keeps. Returns the index of the sum
// that is now in `sums[0]`, or -1 if another member has the same sums.
template <int mask, int count, class T> INLINE int reduce_and_scatter(T* sums) {
  int first = 0, kept = count;
  bool is_duplicate = threadIdx.x & mask & ~31;
  _Pragma("unroll") for (int bit = 16; bit; bit >>= 1) {
    if (!(mask & bit)) continue;
    bool is_upper = threadIdx.x & bit;
    if (kept == 1) {
      sums[0] += shuffle_xor(sums[0], bit);
      is_duplicate |= is_upper;
      continue;
    }
    kept /= 2;
    first += is_upper ? kept : 0;
    _Pragma("unroll") for (int i = 0; i < count / 2; i++) if (i < kept) {
      T lower = sums[i], upper = sums[i + kept];
      sums[i] = (is_upper ? upper : lower) + shuffle_xor(is_upper ? lower : upper, bit);
    }
  }
  _Pragma("unroll") for (int i = 0; i < count; i++) {
    if (i < kept) sums[i] = reduce_team<mask & ~31>(sums[i], [](T a, T b) { return (T)(a + b); });
  }
  return is_duplicate ? -1 : first;
}

// Returns the combination of the values of the preceding members.
template <int mask, class T, class Combine> INLINE T scan_team(T value, T identity, Combine combine) {
  if (!mask) return identity;
  T* values = (T*)team_scratch;
  values[threadIdx.x] = value;
  __syncthreads();
  for (int i = threadIdx.x & ~mask; i < (int)threadIdx.x; i += mask & -mask) identity = combine(identity, values[i]);
  __syncthreads();
  return identity;
}
"""

_ATTENTION = r"""
#define FOR_EACH_ELEMENT \
  _Pragma("unroll") for (int i = 0; i < count; i++) _Pragma("unroll") for (int j = 0; j < width; j++)

template <class T, int width, int count>
INLINE T compute_dot(const Vector<T, width> (&a)[count], const Vector<T, width> (&b)[count]) {
  T total = 0;
  FOR_EACH_ELEMENT total += a[i].at[j] * b[i].at[j];
  return total;
}

// The sum of values, and of their weights, which are relative to the largest score so far.
template <class T, int width, int count> struct OnlineSoftmax {
  Vector<T, width> sums[count] = {};
  T total = 0, largest = sizeof(T) == 4 ? -3.4028234663852886e38 : -1.7976931348623157e308;

  INLINE T compute_weight(T score) { return compute_decay(score - largest); }
  INLINE void raise_largest(T score) {
    T previous = largest;
    largest = fmax(largest, score);
    T factor = compute_weight(previous);
    total *= factor;
    FOR_EACH_ELEMENT sums[i].at[j] *= factor;
  }
  INLINE void add_key(T score, const Vector<T, width> (&values)[count]) {
    T weight = compute_weight(score);
    total += weight;
    FOR_EACH_ELEMENT sums[i].at[j] += weight * values[i].at[j];
  }
  template <int mask> INLINE void merge_groups(T sink) {
    auto add = [](T a, T b) { return a + b; };
    raise_largest(fmax(reduce_team<mask>(largest, [](T a, T b) { return fmax(a, b); }), sink));
    total = reduce_team<mask>(total, add) + compute_weight(sink);
    if constexpr (sizeof(sums[0]) <= sizeof(team_scratch[0])) {
      _Pragma("unroll") for (auto& sum : sums) sum = reduce_team<mask>(sum, [](Vector<T, width> a, Vector<T, width> b) {
        _Pragma("unroll") for (int j = 0; j < width; j++) a.at[j] += b.at[j];
        return a;
      });
    } else {
      FOR_EACH_ELEMENT sums[i].at[j] = reduce_team<mask>(sums[i].at[j], add);
    }
  }
};
"""

_SAMPLING = r"""
enum Padding { ZEROS, BORDER, REFLECTION };
struct Tap { int index; float weight; };

template <Padding padding, bool align_corners> INLINE float pad_coordinate(float x, int size) {
  float low = align_corners ? 0 : -0.5f, span = align_corners ? max(size - 1, 1) : size;
  if (padding == REFLECTION) x = span - fabs(fmodf(fabs(x - low), 2 * span) - span) + low;
  return padding == ZEROS ? x : minimum<float>(maximum<float>(x, 0), size - 1);
}

// Returns tap `offset` of the `count` around `location`, which spans -1 to 1. One that is out of bounds has weight 0.
template <int count, Padding padding, bool align_corners> INLINE Tap locate_tap(float location, int size, int offset) {
  float position = align_corners ? (location + 1) / 2 * (size - 1) : ((location + 1) * size - 1) / 2;
  if (count < 4) position = pad_coordinate<padding, align_corners>(position, size);
  float x = (count == 1 ? rint(position) : floor(position) - (count == 4)) + offset, d = fabs(x - position);
  float cubic = d <= 1 ? (1.25f * d - 2.25f) * d * d + 1 : d < 2 ? (((d - 5) * d + 8) * d - 4) * -0.75f : 0;
  x = pad_coordinate<padding, align_corners>(x, size);
  return x >= 0 && x < size ? Tap{(int)x, count == 1 ? 1 : count == 2 ? 1 - d : cubic} : Tap{};
}
"""

PRELUDE = (
    f"constexpr int THREAD_COUNT = {THREAD_COUNT}, MAX_ERROR_VALUES = {MAX_ERROR_VALUES}, "
    f"SHARED_ARENA_BYTES = {SHARED_ARENA_BYTES};"
    f"{_TYPES}{_CONTROL}{_ARITHMETIC}{_MEMORY}{_TEAMS}{_ATTENTION}{_SAMPLING}"
)
