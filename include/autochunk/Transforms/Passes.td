//===- Passes.td - AutoChunk's passes, in order ------------*- tablegen -*-===//

#ifndef AUTOCHUNK_TRANSFORMS_PASSES_TD
#define AUTOCHUNK_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

class ModelPass<string flag> : Pass<flag, "::mlir::ModuleOp"> {
  let dependentDialects = ["::autochunk::graph::GraphDialect"];
}

def SetTargetPass : ModelPass<"graph-set-target"> {
  let summary = "Record the device that later passes plan for";
  let options = [
    Option<"device", "device", "std::string", "\"cuda\"", "cuda or cpu">,
    Option<"tf32", "tf32", "bool", "false", "Let CUDA use TF32">,
  ];
}

def PlacePass : ModelPass<"graph-place"> {
  let summary = "Mark weights, inputs or outputs as lying on the host";
  let options = [
    ListOption<"onHost", "on-host", "std::string",
               "Any of weights, inputs and outputs">,
  ];
}

def SimplifyPass : ModelPass<"graph-simplify"> {
  let summary = "Bring an imported graph into the form that runs best";
  let description = [{
    Recognises attention and causal masks, cancels the transposes around
    convolutions, fuses scales, biases, residuals and activations into library
    calls, and splits norms and softmax into statistics and their application.
    No `graph.norm`, `graph.softmax` or `graph.conv_transpose` remains.
  }];
  let options = [
    Option<"keepWeightLayout", "keep-weight-layout", "bool", "false",
           "Rearrange filters during each call, not when they are loaded">,
  ];
}

def FusePass : ModelPass<"graph-fuse"> {
  let summary = "Gather fusible ops into kernels";
  let description = [{
    Decides which values are stored. Afterwards each op is a weight, a view, or
    a step that writes one buffer. Cheap values are computed again in each
    kernel that reads them, so concatenations and upsamplings exist only where
    a library call needs them.
  }];
}

def ChunkPass : ModelPass<"graph-chunk"> {
  let summary = "Split the peaks of a fused graph into loops";
  let description = [{
    Searches for the fastest plan whose arena and outputs fit the limit, and
    turns it into `scf.for` loops over slices. With no limit it reorders the
    steps, and chunks only where that is faster.

    It adds the transfers of what lies on the host or is spilled there, each
    with its wait right behind it, and chooses the weights to keep.

    For a training step it also applies a schedule of checkpoints: it copies the
    forward steps that are to run again, and puts a `graph.backward` between the
    two passes.
  }];
  let options = [
    Option<"maxMemory", "max-memory", "std::string", "",
           "The limit: a size, a percentage or min">,
    Option<"maxHostMemory", "max-host-memory", "std::string", "",
           "The limit on spills and staging: a size, 0 or auto">,
    Option<"maxSlowdown", "max-slowdown", "double", "2",
           "How much slower a min plan may be">,
    Option<"surveys", "survey", "bool", "false",
           "Also plan for other limits, for the report's web page">,
  ];
}

def AllocatePass : ModelPass<"graph-allocate"> {
  let summary = "Place every buffer and workspace";
  let description = [{
    Gives each step a `graph.place` for its result and a `graph.workspace`, in
    the arena or in an output that is not yet written, and the module its
    `graph.arena` size. Uploads then move up, and the waits for downloads down,
    as far as the limit has room. An independent check of it all follows.
  }];
}

def PrintRulesPass : ModelPass<"graph-print-rules"> {
  let summary = "Report each op's dimension rule in a remark";
}

def EstimateMemoryPass : ModelPass<"graph-estimate-memory"> {
  let summary = "Print the live bytes at each step, and the peak regions";
  let description = [{
    Takes a fused graph, with or without loops. It counts views once, and
    includes in-place reuse and workspaces.
  }];
}

#endif // AUTOCHUNK_TRANSFORMS_PASSES_TD
