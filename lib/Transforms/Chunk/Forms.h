//===- Forms.h - Other forms of a program, for tight limits ---------------===//
//
// Some ops are fastest in a form that needs much at once: attention all its
// keys, a scan its lines, any op the whole of a small batch. Where that takes
// much memory and the plan is slow, the program is restated without them, and
// planned too. The fastest plan wins. Loose limits never pay for another form.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_TRANSFORMS_CHUNK_FORMS_H
#define AUTOCHUNK_TRANSFORMS_CHUNK_FORMS_H

#include "Residency.h"
#include "Restate.h"

namespace autochunk {

/// Plans as a `Residency` does, but with the best of the forms.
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

  /// Null if nothing that this form removes is in the way of about these
  /// `bytes`.
  Residency *getRestated(const Form &form, int64_t bytes);
  double getLeastRestatedSeconds();
  Planned adopt(Planned other);

  mlir::ModuleOp module;
  Target target;
  int64_t hostLimit;
  Residency first;
  /// By the form, and the number of ops that are restated.
  std::map<std::pair<const Form *, size_t>, Restated> restated;
};

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_CHUNK_FORMS_H
