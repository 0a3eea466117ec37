//===- GraphInterfaces.td - What passes ask of an op -------*- tablegen -*-===//

#ifndef AUTOCHUNK_GRAPH_INTERFACES_TD
#define AUTOCHUNK_GRAPH_INTERFACES_TD

include "mlir/IR/OpBase.td"

def Graph_RuleOpInterface : OpInterface<"RuleOpInterface"> {
  let cppNamespace = "::autochunk::graph";
  let description = [{
    An op that says how the dimensions of its result relate to its operands'.
    The search and the loop builder know ops through this alone.
  }];
  let methods = [
    InterfaceMethod<"Returns the dimension rule. It changes no IR.",
      "::autochunk::Rule", "getRule">,
    InterfaceMethod<[{
        Adjusts this op, a fresh clone that already has the operands and the
        result type of one tile, so that it computes that tile.
      }], "void", "adaptToTile", (ins "const ::autochunk::graph::Tile &":$tile),
      "", "return;">,
  ];
}

def Graph_ViewOpInterface : OpInterface<"ViewOpInterface"> {
  let cppNamespace = "::autochunk::graph";
  let description = "An op whose result can share its operand's memory.";
  let methods = [
    InterfaceMethod<[{
        Returns where the result's elements lie, given where the operand's do,
        or nothing if no strides describe that.
      }], "std::optional<::autochunk::graph::Layout>", "getLayout",
      (ins "const ::autochunk::graph::Layout &":$source)>,
  ];
}

def Graph_StepOpInterface : OpInterface<"StepOpInterface"> {
  let cppNamespace = "::autochunk::graph";
  let description = [{
    An op that runs as one step of a program and writes a buffer: a library
    call or a generated kernel.
  }];
  let methods = [
    InterfaceMethod<"Whether an operand can be read with these strides.",
      "bool", "acceptsStrides",
      (ins "unsigned":$operand, "::llvm::ArrayRef<int64_t>":$strides,
           "::autochunk::rt::Device":$device), "", [{
        return ::autochunk::graph::isPacked(
            ::autochunk::graph::shapeOf($_op->getOperand(operand)), strides);
      }]>,
    InterfaceMethod<[{
        Whether the result may take an operand's place in memory, because each
        element is read only to compute the element that replaces it.
      }], "bool", "canOverwrite", (ins "unsigned":$operand), "",
      "return false;">,
    InterfaceMethod<"Whether the result can be written with these strides.",
      "bool", "writesStrides", (ins "::llvm::ArrayRef<int64_t>":$strides), "", [{
        return ::autochunk::graph::isPacked(
            ::autochunk::graph::shapeOf($_op->getResult(0)), strides);
      }]>,
  ];
}

def Graph_LibraryOpInterface : OpInterface<"LibraryOpInterface"> {
  let cppNamespace = "::autochunk::graph";
  let description = [{
    A step that a backend runs. Its cost, its workspace and its entry in a
    schedule all follow from the problem that it describes.
  }];
  let methods = [
    InterfaceMethod<"Fills in the call that computes one tile of the op.",
      "void", "describe", (ins "const ::autochunk::graph::CallSite &":$site,
                               "::autochunk::graph::LibraryCall &":$call)>,
  ];
}

#endif // AUTOCHUNK_GRAPH_INTERFACES_TD
