//===- Reducers.h - The reducers of graph.reduce --------------------------===//
//
// A reducer is the state of a reduction over some run of elements. It starts
// from the first element, takes the others through `add`, and after `close` can
// be merged with the state of another run: another thread's, or another
// chunk's. There is no empty state, so no reducer needs an identity.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_KERNELS_REDUCERS_H
#define AUTOCHUNK_RUNTIME_KERNELS_REDUCERS_H

#include "autochunk/Runtime/Kernels/Functions.h"

namespace autochunk::kernels {

/// The most values that a reducer writes for one output.
constexpr int kMostStatistics = 3;

template <typename T, typename Function>
struct Fold {
  using Output = T;
  T value;

  static AC_INLINE Fold start(T x, int64_t) { return {x}; }
  AC_INLINE void add(T x, int64_t) { value = Function::apply(value, x); }
  AC_INLINE void close(int64_t) {}
  AC_INLINE void merge(const Fold &other) { add(other.value, 0); }

  /// The statistics of one output lie `pitch` elements apart.
  AC_INLINE void write(T *out, int64_t /*pitch*/) const { *out = value; }
  static AC_INLINE Fold read(const T *in, int64_t /*pitch*/) { return {*in}; }
};

template <typename T>
using Sum = Fold<T, op::addFunction>;
template <typename T>
using Product = Fold<T, op::mulFunction>;
template <typename T>
using Max = Fold<T, op::maxFunction>;
template <typename T>
using Min = Fold<T, op::minFunction>;

template <typename T, bool IsMax>
struct Position {
  using Output = int64_t;
  T value;
  int64_t position;

  static AC_INLINE Position start(T x, int64_t at) { return {x, at}; }
  AC_INLINE void add(T x, int64_t at) {
    bool ties = x == value || (x != x && value != value);
    if (ties ? at < position : x != x || (IsMax ? x > value : x < value))
      *this = {x, at};
  }
  AC_INLINE void close(int64_t) {}
  AC_INLINE void merge(const Position &other) {
    add(other.value, other.position);
  }
  AC_INLINE void write(int64_t *out, int64_t) const { *out = position; }
};

template <typename T>
using ArgMax = Position<T, true>;
template <typename T>
using ArgMin = Position<T, false>;

/// A run sums its distances from its first element, which spares a division for
/// each and keeps a large mean from swamping the variance. Runs merge by the
/// formula of Chan, Golub and LeVeque.
template <typename T>
struct Moments {
  using Output = T;
  /// Until `close`: the first element, the sum of distances and of their
  /// squares.
  T count, mean, squares;

  static AC_INLINE Moments start(T x, int64_t) { return {x, x - x, x - x}; }
  AC_INLINE void add(T x, int64_t) {
    T distance = x - count;
    mean += distance;
    squares += distance * distance;
  }
  AC_INLINE void close(int64_t elements) {
    T shift = libm::fastDivide(mean, T(elements));
    *this = {T(elements), count + shift,
             op::maxFunction::apply(squares - shift * mean, T(0))};
  }
  AC_INLINE void merge(const Moments &other) {
    T total = count + other.count, distance = other.mean - mean;
    T share = libm::fastDivide(other.count, total);
    *this = {total, mean + distance * share,
             squares + other.squares + distance * distance * count * share};
  }
  AC_INLINE void write(T *out, int64_t pitch) const {
    out[0] = count;
    out[pitch] = mean;
    out[2 * pitch] = squares;
  }
  static AC_INLINE Moments read(const T *in, int64_t pitch) {
    return {in[0], in[pitch], in[2 * pitch]};
  }
};

/// The sum of exp(x - max), rescaled whenever the maximum grows.
template <typename T>
struct ExpSum {
  using Output = T;
  T max, sum;

  static AC_INLINE ExpSum start(T x, int64_t) { return {x, x == x ? 1 : x}; }
  AC_INLINE void add(T x, int64_t) { merge({x, 1}); }
  AC_INLINE void close(int64_t) {}
  AC_INLINE void merge(const ExpSum &other) {
    T rise = other.max == max ? 0 : other.max - max;
    T decay = libm::fastExp(-libm::fabs(rise));
    *this = rise > 0 ? ExpSum{other.max, sum * decay + other.sum}
                     : ExpSum{max, sum + other.sum * decay};
  }
  AC_INLINE void write(T *out, int64_t pitch) const {
    out[0] = max;
    out[pitch] = max == T(kInfinity) ? T(kNaN) : sum;
  }
  static AC_INLINE ExpSum read(const T *in, int64_t pitch) {
    return {in[0], in[pitch]};
  }
};

/// One launch of a reducing kernel. Its body gives the element for an output
/// and a position along the reduction; one of the two counts vectors.
template <typename Reducer>
struct Reduction {
  using Output = typename Reducer::Output;

  Output *result;
  /// Room for `splits` partial states of each output, if that is above 1.
  void *workspace;
  /// The result of earlier chunks, or null. It may be `result` itself.
  const Output *accumulator;
  int64_t outputs, length, splits;

  AC_INLINE Reducer *getPartials(int64_t output) const {
    return static_cast<Reducer *>(workspace) + output * splits;
  }

  AC_INLINE void deliver(int64_t output, int64_t split,
                         const Reducer &state) const {
    if (splits == 1)
      finish(output, state);
    else
      getPartials(output)[split] = state;
  }

  AC_INLINE void finish(int64_t output, Reducer state) const {
    if constexpr (requires { Reducer::read(accumulator, outputs); })
      if (accumulator)
        state.merge(Reducer::read(accumulator + output, outputs));
    state.write(result + output, outputs);
  }
};

} // namespace autochunk::kernels

#endif // AUTOCHUNK_RUNTIME_KERNELS_REDUCERS_H
