//===- OpClasses.td - What the ops have in common ----------*- tablegen -*-===//

#ifndef AUTOCHUNK_GRAPH_OPCLASSES_TD
#define AUTOCHUNK_GRAPH_OPCLASSES_TD

include "Graph/GraphBase.td"
include "Graph/GraphInterfaces.td"
include "mlir/IR/BuiltinAttributeInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

class Graph_Op<string mnemonic, list<Trait> traits = []>
    : Op<Graph_Dialect, mnemonic, !listconcat([Pure], traits)> {
  let results = (outs Graph_Tensor:$result);
  let hasVerifier = 1;

  // Shared parts of assembly formats.
  string Types = " attr-dict `:` functional-type(operands, results)";
  string ResultType = " attr-dict `:` type($result)";
  string Epilogue = " (`bias` $bias^)? (`residual` $residual^)? "
                    "(`then` $activation^)? (`slope` $slope^)? ";
}

class Ruled<list<string> methods = []>
    : DeclareOpInterfaceMethods<Graph_RuleOpInterface, methods>;
class Step<list<string> methods = []>
    : DeclareOpInterfaceMethods<Graph_StepOpInterface, methods>;
defvar View = DeclareOpInterfaceMethods<Graph_ViewOpInterface>;
// An op that can be computed element by element inside a kernel.
def Fusible : NativeOpTrait<"Fusible"> {
  let cppNamespace = "::autochunk::graph";
}

#endif // AUTOCHUNK_GRAPH_OPCLASSES_TD
