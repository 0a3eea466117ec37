add_executable(autochunk-translate Main.cpp)
target_link_libraries(
  autochunk-translate PRIVATE AutoChunkImport AutoChunkTarget AutoChunkToolSupport
                              AutoChunkTransforms MLIRTranslateLib)
install(TARGETS autochunk-translate RUNTIME DESTINATION bin)
