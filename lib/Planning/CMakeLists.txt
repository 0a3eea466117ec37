# Plain data and algorithms: this layer knows no MLIR.
add_library(AutoChunkPlanning STATIC Rule.cpp)
target_include_directories(AutoChunkPlanning
                           PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_include_directories(AutoChunkPlanning SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS})
target_link_libraries(AutoChunkPlanning PUBLIC LLVMSupport)
