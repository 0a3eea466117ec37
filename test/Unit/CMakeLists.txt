find_package(GTest REQUIRED)

add_executable(compiler-tests AllocationTest.cpp IndexTest.cpp OverlapTest.cpp
                              PipelineTest.cpp PlanningTest.cpp RotorTest.cpp
                              SearchTest.cpp)
target_include_directories(compiler-tests PRIVATE ${PROJECT_SOURCE_DIR}/lib)
target_link_libraries(
  compiler-tests PRIVATE AutoChunkTarget AutoChunkTransforms MLIRParser
                         GTest::gmock_main)
target_compile_options(compiler-tests PRIVATE -O0)
target_compile_definitions(compiler-tests
                           PRIVATE EXAMPLES="${PROJECT_SOURCE_DIR}/examples")
add_test(NAME compiler COMMAND compiler-tests)
