add_executable(autochunk-opt Main.cpp)
target_link_libraries(
  autochunk-opt PRIVATE AutoChunkToolSupport AutoChunkTransforms MLIROptLib)
install(TARGETS autochunk-opt RUNTIME DESTINATION bin)
