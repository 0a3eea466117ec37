//===- Kernels.cpp - The kernels of the hand-written schedules ------------===//

#include <cstdint>

struct Pick {
  float *result;
  const float *rows;
  const int64_t *row;
  int32_t *fault;
};

struct Divide {
  int64_t *quotients, *remainders;
  const int64_t *numbers;
  int64_t divisor;
};

#pragma GCC visibility push(default)
extern "C" {

/// Copies one of two rows of two columns.
void pick(const Pick *job, int64_t begin, int64_t end) {
  bool isInside = *job->row == 0 || *job->row == 1;
  if (!isInside)
    *job->fault = 1; // An index is out of range, with no message.
  for (int64_t column = begin; column < end; ++column)
    job->result[column] = job->rows[(isInside ? *job->row * 2 : 0) + column];
}

void divide(const Divide *job, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    job->quotients[i] = job->numbers[i] / job->divisor;
    job->remainders[i] = job->numbers[i] % job->divisor;
  }
}
}
#pragma GCC visibility pop
