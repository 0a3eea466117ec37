# Plain data and algorithms: this layer knows no MLIR.
add_library(
  AutoChunkPlanning STATIC
  Axis.cpp Chain.cpp Checkpoints.cpp Dataflow.cpp Excerpt.cpp Limit.cpp
  Occupancy.cpp Overlap.cpp Packing.cpp Prolong.cpp Recompute.cpp Reorder.cpp
  Rotor.cpp Rule.cpp Search.cpp Segment.cpp Spill.cpp Staging.cpp Sweep.cpp
  SweepCost.cpp Tilings.cpp Transport.cpp)
target_include_directories(AutoChunkPlanning
                           PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_include_directories(AutoChunkPlanning SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS})
target_link_libraries(AutoChunkPlanning PUBLIC LLVMSupport)
