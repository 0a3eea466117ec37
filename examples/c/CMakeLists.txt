cmake_minimum_required(VERSION 3.25)
project(RunModel LANGUAGES C)

find_package(AutoChunk REQUIRED)
add_executable(run-model main.c)
target_link_libraries(run-model PRIVATE AutoChunk::Runtime)

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(run-model PRIVATE WITH_CUDA)
  target_link_libraries(run-model PRIVATE CUDA::cudart_static)
endif()
