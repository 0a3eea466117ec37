# From the text of kernels to a compiled model's folder. It knows no MLIR.
add_library(
  AutoChunkToolchain STATIC Toolchain/Bundle.cpp Toolchain/HostCompiler.cpp
                            Toolchain/Nvrtc.cpp Toolchain/Toolchain.cpp)
target_include_directories(AutoChunkToolchain SYSTEM
                           PRIVATE ${LLVM_INCLUDE_DIRS})
target_link_libraries(AutoChunkToolchain PUBLIC AutoChunkRuntimeCore
                      PRIVATE LLVMSupport)

autochunk_add_layer(
  AutoChunkTarget
  SOURCES Kernels/Geometry.cpp
          Kernels/Index.cpp
          Kernels/KernelBody.cpp
          Kernels/KernelOps.cpp
          Kernels/KernelTile.cpp
          Kernels/Launches.cpp
          Kernels/Parameters.cpp
          Kernels/Rows.cpp
          Schedule/BuildSchedule.cpp
          Schedule/ScheduleState.cpp
          Source/PrintProgram.cpp
          Source/Source.cpp
  LINKS AutoChunkAnalysis AutoChunkRuntimeCore)
