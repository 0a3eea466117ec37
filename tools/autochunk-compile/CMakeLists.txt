add_executable(autochunk-compile Compile.cpp Main.cpp)
target_link_libraries(
  autochunk-compile
  PRIVATE AutoChunkImport AutoChunkTarget AutoChunkToolchain
          AutoChunkToolSupport AutoChunkTransforms MLIRParser)
add_dependencies(autochunk-compile autochunk AutoChunkRuntimeHeaders)
install(TARGETS autochunk-compile RUNTIME DESTINATION bin)
