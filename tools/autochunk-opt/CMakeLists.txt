add_executable(autochunk-opt Main.cpp)
target_link_libraries(autochunk-opt PRIVATE AutoChunkGraph MLIROptLib)
