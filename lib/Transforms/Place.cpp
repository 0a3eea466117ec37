//===- Place.cpp - Saying which tensors lie on the host -------------------===//

#include "Graph/Phase.h"
#include "autochunk/Transforms/Passes.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace autochunk {
#define GEN_PASS_DEF_PLACEPASS
#include "Transforms/Passes.h.inc"
} // namespace autochunk

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// A gradient lies where its tensor does.
static StringRef getKindOfResult(Block &body, unsigned result) {
  switch (getGradient(body, result)) {
  case Gradient::None:
    return "outputs";
  case Gradient::OfInput:
    return "inputs";
  case Gradient::OfWeight:
    return "weights";
  }
  llvm_unreachable("an unknown gradient");
}

namespace {
struct PlaceOnHost : autochunk::impl::PlacePassBase<PlaceOnHost> {
  using Base::Base;

  void runOnOperation() override {
    Block *body = getMainBody(getOperation());
    if (!body || failed(place(*body)))
      signalPassFailure();
  }

  LogicalResult place(Block &body);
};
} // namespace

LogicalResult PlaceOnHost::place(Block &body) {
  Location nowhere = UnknownLoc::get(&getContext());
  for (StringRef kind : onHost)
    if (!llvm::is_contained({"weights", "inputs", "outputs"}, kind))
      return emitError(nowhere)
             << "'" << kind
             << "' cannot be on the host: expected weights, inputs or outputs";

  auto main = cast<func::FuncOp>(body.getParentOp());
  auto mark = UnitAttr::get(&getContext());
  bool isPlanned = getPhase(getOperation()) == Phase::Chunked, isLate = false;
  for (BlockArgument input : body.getArguments())
    if (llvm::is_contained(onHost,
                           isGradientArgument(input) ? "outputs" : "inputs")) {
      isLate |= isPlanned && !originatesOnHost(input);
      main.setArgAttr(input.getArgNumber(), kHostAttr, mark);
    }
  for (unsigned result : llvm::seq(main.getNumResults()))
    if (llvm::is_contained(onHost, getKindOfResult(body, result))) {
      isLate |= isPlanned && !isReturnedOnHost(body, result);
      main.setResultAttr(result, kHostAttr, mark);
    }
  for (WeightOp weight : body.getOps<WeightOp>())
    if (llvm::is_contained(onHost, "weights") &&
        weight.getHome() == Home::Device) {
      isLate |= isPlanned || weight.getOrder();
      weight.setHome(Home::Host);
    }
  if (isLate)
    return emitError(nowhere, "the model is planned already, with its tensors "
                              "on the device; give it as it was exported");
  return success();
}
