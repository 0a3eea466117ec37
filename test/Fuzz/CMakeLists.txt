# Every build compiles it, and the preset `sanitize` links it.
add_library(AutoChunkFuzzer OBJECT Fuzzer.cpp)
set(layers AutoChunkImport AutoChunkTarget AutoChunkToolSupport
           AutoChunkTransforms MLIRParser)
target_link_libraries(AutoChunkFuzzer PUBLIC ${layers})

if(CMAKE_CXX_FLAGS MATCHES fuzzer-no-link)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE AutoChunkFuzzer)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
