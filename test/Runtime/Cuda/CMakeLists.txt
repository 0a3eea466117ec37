# The tests are pytest's; this library lets them reach the backend.
add_library(autochunk_cuda_harness MODULE Harness.cpp)
target_include_directories(
  autochunk_cuda_harness PRIVATE ${PROJECT_SOURCE_DIR}/include
                                 ${PROJECT_SOURCE_DIR}/lib/Runtime)
target_link_libraries(autochunk_cuda_harness PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(autochunk_cuda_harness autochunk_cuda)
