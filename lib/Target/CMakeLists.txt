
# From emitted source to a compiled model's folder. It knows no MLIR.
add_library(AutoChunkToolchain STATIC Bundle.cpp Toolchain.cpp)
target_link_libraries(AutoChunkToolchain PUBLIC AutoChunkRuntimeCore)
