#include "Graph/Phase.h"

#include "Graph/Graph.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

constexpr StringLiteral kNames[] = {"imported", "simplified", "fused",
                                    "chunked"};

static std::optional<Phase> parsePhase(Attribute stamp) {
  auto name = dyn_cast_if_present<StringAttr>(stamp);
  const auto *found = llvm::find(kNames, name ? name.getValue() : "");
  if (found == std::end(kNames))
    return std::nullopt;
  return static_cast<Phase>(found - kNames);
}

static bool isPlanned(Operation *op) {
  return isa<BackwardOp, TransferOp, ChannelOp, WaitOp>(op);
}

static bool admits(Phase phase, Operation *op) {
  switch (phase) {
  case Phase::Imported:
    return op->getNumRegions() == 0 && !isPlanned(op);
  case Phase::Simplified:
    return op->hasTrait<Fusible>() ||
           isa<WeightOp, ReduceOp, LibraryOpInterface>(op);
  case Phase::Fused:
    return isa<WeightOp, ViewOpInterface, KernelOp, LibraryOpInterface>(op);
  case Phase::Chunked:
    return admits(Phase::Fused, op) || isPlanned(op) ||
           isa<scf::ForOp, tensor::EmptyOp, tensor::ExtractSliceOp,
               tensor::InsertSliceOp, affine::AffineApplyOp, arith::ConstantOp>(
               op);
  }
  llvm_unreachable("an unknown phase");
}

/// The first op that `phase` does not admit, or null.
static Operation *findStray(Operation *parent, Phase phase) {
  for (Region &region : parent->getRegions())
    for (Operation &op : region.getOps()) {
      if (op.hasTrait<OpTrait::IsTerminator>())
        continue;
      if (!admits(phase, &op))
        return &op;
      if (Operation *stray =
              isa<KernelOp>(op) ? nullptr : findStray(&op, phase))
        return stray;
    }
  return nullptr;
}

static Operation *findStrayInModel(ModuleOp module, Phase phase) {
  auto main = module.lookupSymbol<func::FuncOp>("main");
  return main ? findStray(main, phase) : nullptr;
}

Phase graph::getPhase(ModuleOp module) {
  if (std::optional<Phase> phase = parsePhase(module->getAttr(kPhaseAttr)))
    return *phase;
  for (Phase phase : {Phase::Imported, Phase::Fused})
    if (!findStrayInModel(module, phase))
      return phase;
  return Phase::Chunked;
}

void graph::setPhase(ModuleOp module, Phase phase) {
  module->setAttr(
      kPhaseAttr,
      StringAttr::get(module.getContext(), kNames[llvm::to_underlying(phase)]));
}

LogicalResult graph::verifyPhase(ModuleOp module, Phase phase) {
  if (Operation *stray = findStrayInModel(module, phase))
    return stray->emitOpError("has no place in a model that is ")
           << kNames[llvm::to_underlying(phase)];
  return success();
}

LogicalResult graph::verifyPhaseAttr(Operation *op, Attribute stamp) {
  auto module = dyn_cast<ModuleOp>(op);
  std::optional<Phase> phase = parsePhase(stamp);
  if (!module || !phase)
    return emitError(op->getLoc())
           << kPhaseAttr << " belongs on the module, as one of "
           << llvm::join(ArrayRef(kNames), ", ");
  return verifyPhase(module, *phase);
}
