
# From emitted source to a compiled model's folder. It knows no MLIR.
add_library(AutoChunkToolchain STATIC Bundle.cpp Toolchain.cpp)
target_link_libraries(AutoChunkToolchain PUBLIC AutoChunkRuntimeCore)

autochunk_add_layer(
  AutoChunkTarget
  SOURCES Emit.cpp Index.cpp KernelBody.cpp KernelOps.cpp PrintKernel.cpp
          PrintLibraryCall.cpp Source.cpp
  LINKS AutoChunkAnalysis)

autochunk_add_layer(
  AutoChunkToolSupport
  SOURCES Devices.cpp ToolFiles.cpp
  LINKS AutoChunkGraph AutoChunkRuntimeCore)
