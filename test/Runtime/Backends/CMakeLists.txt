# The tests are pytest's; this library lets them reach the backends.
add_library(autochunk_harness MODULE Harness.cpp)
target_link_libraries(autochunk_harness PRIVATE AutoChunkRuntimeCore)
add_dependencies(autochunk_harness AutoChunkBackends)
