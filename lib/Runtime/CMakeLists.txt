# Adds libautochunk_<device>.so, which implements Backend.h, as the target
# autochunk_<device>. The other arguments are its sources.
function(autochunk_add_backend device)
  set(target autochunk_${device})
  add_library(${target} MODULE ${ARGN})
  target_include_directories(
    ${target} PRIVATE ${PROJECT_SOURCE_DIR}/include
                      ${PROJECT_SOURCE_DIR}/lib/Runtime)
  target_link_options(${target} PRIVATE LINKER:--no-undefined)
  set_target_properties(
    ${target} PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET
                                                      hidden)
  add_dependencies(AutoChunkBackends ${target})
  install(TARGETS ${target} LIBRARY DESTINATION lib)
endfunction()
add_custom_target(AutoChunkBackends)

option(AUTOCHUNK_BUILD_CUDA "Build the CUDA backend if nvcc is found" ON)
find_program(AUTOCHUNK_NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda
             PATH_SUFFIXES bin)
if(AUTOCHUNK_BUILD_CUDA AND AUTOCHUNK_NVCC
   AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/Cuda/CMakeLists.txt)
  add_subdirectory(Cuda)
endif()
