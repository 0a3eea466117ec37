//===- Forms.h - A second form of a program, for tight limits -------------===//
//
// Some ops are fastest in a form that needs a dimension whole: attention its
// keys, a scan its lines, a circular padding or a roll its rows. Where that is
// a good part of the limit, the program is restated without them, and planned
// too. The faster plan wins. Other limits never pay for the second form.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_TRANSFORMS_CHUNK_FORMS_H
#define AUTOCHUNK_TRANSFORMS_CHUNK_FORMS_H

#include "Residency.h"

namespace autochunk {

/// Plans as a `Residency` does, but with the better of the forms.
class Forms {
public:
  /// Adds the copies that a fused program needs before it is planned.
  static llvm::Error prepare(mlir::Block &body, const Target &target);
  /// For a `module` that is prepared.
  Forms(mlir::ModuleOp module, const Target &target, int64_t hostLimit);

  int64_t getUnchunkedBytes() { return first.getUnchunkedBytes(); }
  Planned planUnlimited() { return first.planUnlimited(); }
  std::optional<Planned> plan(int64_t limit);
  Planned planSmallest(double slowdown);
  Residency::Shortfall explainShortfall(int64_t limit, bool mayRaiseHostLimit);
  Survey survey(const Planned &chosen);

private:
  struct Restated {
    mlir::OwningOpRef<mlir::ModuleOp> module;
    std::unique_ptr<Residency> residency;
  };

  /// Null if nothing would be in the way of plans of about these `bytes`.
  Residency *getSecond(int64_t bytes);
  double getLeastSecondsOfSecond();
  Planned adopt(Planned second);

  mlir::ModuleOp module;
  Target target;
  int64_t hostLimit;
  Residency first;
  /// By the number of ops that are restated.
  std::map<size_t, Restated> restated;
};

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_CHUNK_FORMS_H
