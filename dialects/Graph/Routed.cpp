//===- Routed.cpp - The product of a mixture of experts -------------------===//

#include "Graph/Expect.h"
#include "Graph/Library.h"

// A field that is added to the problem must be given a value here.
#pragma GCC diagnostic error "-Wmissing-field-initializers"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

LogicalResult RoutedMatmulOp::verify() {
  if (rankOf(getRoutes()) < 2 || rankOf(getLhs()) < 2 || rankOf(getRhs()) != 3)
    return emitOpError("expects rows, routes for them, and a matrix for each "
                       "expert");
  ArrayRef<int64_t> rhs = shapeOf(getRhs());
  if (sizeOf(getRhs()) == 0 || rhs[0] > rt::RoutedProblem::kMaxExperts ||
      sizeOf(getRoutes()) > rt::RoutedProblem::kMaxRows)
    return emitOpError("takes 1 to ")
           << rt::RoutedProblem::kMaxExperts << " matrices with elements, and "
           << rt::RoutedProblem::kMaxRows << " routes at most";
  Shape routes(shapeOf(getRoutes())), lhs = routes, result = routes;
  routes.back() = 1;
  lhs.back() = rhs[1];
  result.back() = rhs[2];
  if (shapeOf(getLhs()).end()[-2] == 1)
    lhs.end()[-2] = 1;
  Type element = elementOf(getRhs());
  return success(succeeded(expectType(*this, "routes", getRoutes(), routes,
                                      elementOf(getRoutes()))) &&
                 succeeded(expectType(*this, "lhs", getLhs(), lhs, element)) &&
                 succeeded(expectResult(*this, result, element)));
}

/// Any row may need any expert, and a row's slots stay together.
Rule RoutedMatmulOp::getRule() {
  Rule rule = Rule::forResult(shapeOf(*this));
  int64_t column = rule.resultRank - 1;
  rule.block(column - 1);
  auto readRows = [&](unsigned operand) {
    Read read{operand, {}};
    for (auto [dim, size] : llvm::enumerate(shapeOf(getOperand(operand))))
      read.dims.push_back(std::cmp_less(dim, column - 1) ? Access::parallel(dim)
                                                         : Access::whole(size));
    return read;
  };
  ArrayRef<int64_t> rhs = shapeOf(getRhs());
  rule.reads = {readRows(0),
                {1,
                 {Access::whole(rhs[0]), Access::whole(rhs[1]),
                  Access::parallel(column)}},
                readRows(2)};
  return rule;
}

bool RoutedMatmulOp::acceptsStrides(unsigned operand, ArrayRef<int64_t> strides,
                                    rt::Device) {
  ArrayRef<int64_t> shape = shapeOf(getOperand(operand));
  return operand == 1 ? areMatrices(shape, strides) : isPacked(shape, strides);
}

void RoutedMatmulOp::describe(const CallSite &site, LibraryCall &call) {
  ArrayRef<int64_t> rhs = shapeOf(getRhs());
  rt::RoutedProblem problem{.type = getDType(elementOf(*this)),
                            .rows = volume(site.loops.drop_back()),
                            .sharing = shapeOf(*this).end()[-2] /
                                       shapeOf(getLhs()).end()[-2],
                            .experts = rhs[0],
                            .n = site.loops.back().size(),
                            .k = rhs[1],
                            .rhsStrides = {},
                            .allowTF32 = site.matmulTF32};
  if (!site.strides.empty())
    for (auto [to, size, stride] :
         llvm::zip(problem.rhsStrides, rhs, site.strides[1]))
      to = size == 1 ? 1 : stride;
  // The stride of a lone expert is not to spoil the alignment.
  problem.rhsStrides[0] *= rhs[0] != 1;
  call.problem = problem;
}
