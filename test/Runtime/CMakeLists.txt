find_package(GTest REQUIRED)

add_library(test_kernels MODULE Inputs/Kernels.cpp)
set_target_properties(test_kernels PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                              ${CMAKE_CURRENT_BINARY_DIR})

add_executable(runtime-tests ApiTest.cpp CacheTest.cpp FormatsTest.cpp
                             RunnerTest.cpp ScheduleTest.cpp TransferTest.cpp)
target_link_libraries(runtime-tests PRIVATE autochunk AutoChunkRuntimeCore
                                            GTest::gmock_main)
target_compile_options(runtime-tests PRIVATE -O0 -Wno-sign-compare)
target_compile_definitions(
  runtime-tests
  PRIVATE TEST_INPUTS="${CMAKE_CURRENT_SOURCE_DIR}/Inputs"
          TEST_KERNELS="$<TARGET_FILE:test_kernels>"
          TEST_CMAKE="${CMAKE_COMMAND}"
          TEST_GENERATOR="${CMAKE_GENERATOR}"
          TEST_C_FLAGS="${CMAKE_C_FLAGS}"
          TEST_C_COMPILER="${CMAKE_C_COMPILER}")
add_dependencies(runtime-tests test_kernels autochunk-run AutoChunkRuntimeHeaders)
if(TARGET AutoChunkToolchain)
  target_sources(runtime-tests PRIVATE BundleTest.cpp)
  target_link_libraries(runtime-tests PRIVATE AutoChunkToolchain)
endif()
if(AUTOCHUNK_BUILD_COMPILER)
  target_sources(runtime-tests PRIVATE ToolsTest.cpp)
  add_dependencies(runtime-tests autochunk-compile autochunk-opt
                   autochunk-translate)
endif()
add_test(NAME runtime COMMAND runtime-tests)

# These need a GPU. They link no LLVM, so that they can be taken to one.
if(TARGET autochunk_cuda)
  find_library(
    AUTOCHUNK_CUDART_LIBRARY cudart_static
    HINTS ${AUTOCHUNK_NVCC}/../..
    PATH_SUFFIXES lib lib64 REQUIRED)
  add_executable(link-tests LinkTest.cpp)
  target_include_directories(
    link-tests SYSTEM
    PRIVATE $<TARGET_PROPERTY:autochunk_cuda,INCLUDE_DIRECTORIES>)
  target_link_libraries(link-tests PRIVATE AutoChunkRuntimeCore GTest::gmock_main
                                           ${AUTOCHUNK_CUDART_LIBRARY} rt)
  target_compile_options(link-tests PRIVATE -O0 -Wno-sign-compare)
  target_compile_definitions(
    link-tests PRIVATE $<TARGET_PROPERTY:runtime-tests,COMPILE_DEFINITIONS>)
  add_dependencies(link-tests autochunk_cuda)
  add_test(NAME link COMMAND link-tests)
endif()

add_subdirectory(Backends)
