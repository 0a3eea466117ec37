//===- Program.cpp - y = (x * w)[row], written by hand --------------------===//
//
// manifest-v1.json has its signature. Compiled with -DFORGETFUL, it reads the
// arena without having written it.
//
//===----------------------------------------------------------------------===//

#include "autochunk/Runtime/Program.h"

using namespace autochunk::rt;

static constexpr MatmulProblem kProduct = {.type = DType::F32,
                                           .outputType = DType::F32,
                                           .m = 2,
                                           .n = 2,
                                           .k = 3,
                                           .lhsStrides = {3, 1},
                                           .rhsStrides = {1, 3}};

// NOLINTBEGIN(readability-identifier-naming)
extern "C" __attribute__((visibility("default"))) void
autochunk_program(Context &context, const Arguments &arguments) {
  // NOLINTEND(readability-identifier-naming)
  context.enterRegion("body");
  context.step("layers.\"0\"", "matmul");
#ifndef FORGETFUL
  context.matmul(kProduct,
                 {arguments.inputs[0], arguments.weights[0], nullptr, nullptr,
                  arguments.arena},
                 {});
#endif
  context.leaveRegion();

  context.step("picker", "gather");
  int64_t row = *static_cast<const int64_t *>(arguments.inputs[1]);
  if (row < 0 || row >= kProduct.m) {
    *arguments.indexFault = 1;
    row = 0;
  }
  for (int64_t column = 0; column < kProduct.n; ++column)
    static_cast<float *>(arguments.outputs[0])[column] =
        static_cast<const float *>(arguments.arena)[row * kProduct.n + column];
}
