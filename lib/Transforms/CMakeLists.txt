autochunk_tablegen(
  AutoChunkPassesIncGen
  ${PROJECT_SOURCE_DIR}/include/autochunk/Transforms/Passes.td
  "Passes.h.inc:-gen-pass-decls:-name=AutoChunk" Passes.md:-gen-pass-doc)

autochunk_add_layer(
  AutoChunkTransforms
  SOURCES Allocate.cpp
          Chunk/BuildLoops.cpp
          Chunk/Chunk.cpp
          Chunk/Concatenations.cpp
          Chunk/Explain.cpp
          Chunk/Forms.cpp
          Chunk/Iterations.cpp
          Chunk/Ladder.cpp
          Chunk/Obstacle.cpp
          Chunk/Program.cpp
          Chunk/Residency.cpp
          Chunk/Restate.cpp
          Chunk/TileBuilder.cpp
          Fuse.cpp
          Inspect.cpp
          Pipeline.cpp
          Place.cpp
          Simplify/Activations.cpp
          Simplify/Alignment.cpp
          Simplify/Attention.cpp
          Simplify/Canonical.cpp
          Simplify/Decoding.cpp
          Simplify/Distances.cpp
          Simplify/Epilogues.cpp
          Simplify/Gates.cpp
          Simplify/Gathers.cpp
          Simplify/Libraries.cpp
          Simplify/Lines.cpp
          Simplify/LopsidedAttention.cpp
          Simplify/Masks.cpp
          Simplify/Merges.cpp
          Simplify/Parts.cpp
          Simplify/Patches.cpp
          Simplify/Projections.cpp
          Simplify/Prologues.cpp
          Simplify/Reductions.cpp
          Simplify/Renumber.cpp
          Simplify/Sampling.cpp
          Simplify/Simplify.cpp
          Simplify/SinkTransposes.cpp
          Simplify/Wraps.cpp
  DEPENDS AutoChunkPassesIncGen
  LINKS AutoChunkAnalysis MLIRPass MLIRTransforms)
