add_executable(autochunk-compile Compile.cpp Main.cpp)
target_link_libraries(
  autochunk-compile PRIVATE AutoChunkTransforms AutoChunkTarget
                            AutoChunkToolchain MLIRParser)
if(TARGET AutoChunkImport)
  target_link_libraries(autochunk-compile PRIVATE AutoChunkImport)
  target_compile_definitions(autochunk-compile PRIVATE AUTOCHUNK_HAS_ONNX)
endif()
add_dependencies(autochunk-compile autochunk AutoChunkRuntimeHeaders)
install(TARGETS autochunk-compile RUNTIME DESTINATION bin)
