set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME Runtime)
# A sanitiser's symbols come from the executable.
if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  add_link_options(LINKER:--no-undefined)
endif()

find_package(nlohmann_json 3.9 REQUIRED)
find_package(Threads REQUIRED)

# All of the runtime but its backends and its C API. The tools link it too.
add_library(
  AutoChunkRuntimeCore STATIC
  Backend/Libraries.cpp
  Backend/Machines.cpp
  Model/Buffers.cpp
  Model/Loading.cpp
  Model/Manifest.cpp
  Model/Model.cpp
  Model/ModelFolder.cpp
  Model/Version1.cpp
  Schedule/Format.cpp
  Schedule/Verify.cpp
  Schedule/Walk.cpp
  System/Cache.cpp
  System/Files.cpp
  System/Host.cpp
  System/Process.cpp
  System/SharedLibrary.cpp
  System/Workers.cpp
  Tensors/Npy.cpp
  Tensors/Safetensors.cpp
  Tensors/Tensor.cpp)
target_include_directories(
  AutoChunkRuntimeCore PUBLIC ${PROJECT_SOURCE_DIR}/include
                              ${PROJECT_SOURCE_DIR}/lib)
target_compile_definitions(AutoChunkRuntimeCore
                           PUBLIC AUTOCHUNK_VERSION="${PROJECT_VERSION}")
target_link_libraries(
  AutoChunkRuntimeCore PUBLIC nlohmann_json::nlohmann_json Threads::Threads
                              ${CMAKE_DL_LIBS})
set_target_properties(
  AutoChunkRuntimeCore PROPERTIES POSITION_INDEPENDENT_CODE ON
                                  CXX_VISIBILITY_PRESET hidden)

add_library(autochunk SHARED Api/CApi.cpp Api/PythonApi.cpp Api/Standalone.cpp)
add_library(AutoChunk::Runtime ALIAS autochunk)
target_include_directories(
  autochunk PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                   $<INSTALL_INTERFACE:include>)
target_link_libraries(autochunk PRIVATE AutoChunkRuntimeCore)
target_link_options(
  autochunk PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/Api/Exports.map)
set_target_properties(autochunk PROPERTIES EXPORT_NAME Runtime)

# Adds libautochunk_<device>.so, which implements Backend.h, as the target
# autochunk_<device>. The other arguments are its sources.
function(autochunk_add_backend device)
  set(target autochunk_${device})
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE AutoChunkRuntimeCore)
  set_target_properties(
    ${target} PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET
                                                      hidden)
  add_dependencies(AutoChunkBackends ${target})
  install(TARGETS ${target} LIBRARY DESTINATION lib)
endfunction()
add_custom_target(AutoChunkBackends)
add_dependencies(autochunk AutoChunkBackends)

add_subdirectory(Cpu)

option(AUTOCHUNK_BUILD_CUDA "Build the CUDA backend if nvcc is found" ON)
find_program(AUTOCHUNK_NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda
             PATH_SUFFIXES bin)
if(AUTOCHUNK_BUILD_CUDA AND AUTOCHUNK_NVCC
   AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/Cuda/CMakeLists.txt)
  add_subdirectory(Cuda)
endif()

# Generated code includes the runtime's headers, which autochunk-compile finds
# at ../include. They are copied, so that the build folder can be moved.
set(headers autochunk/Runtime)
file(GLOB_RECURSE names CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     ${PROJECT_SOURCE_DIR}/include/${headers}/*)
foreach(name IN LISTS names)
  add_custom_command(
    OUTPUT ${PROJECT_BINARY_DIR}/${name}
    COMMAND ${CMAKE_COMMAND} -E copy ${PROJECT_SOURCE_DIR}/${name}
            ${PROJECT_BINARY_DIR}/${name}
    DEPENDS ${PROJECT_SOURCE_DIR}/${name})
endforeach()
list(TRANSFORM names PREPEND ${PROJECT_BINARY_DIR}/)
add_custom_target(AutoChunkRuntimeHeaders ALL DEPENDS ${names})

include(CMakePackageConfigHelpers)
set(package lib/cmake/AutoChunk)
write_basic_package_version_file(AutoChunkConfigVersion.cmake
                                 COMPATIBILITY SameMajorVersion)
install(TARGETS autochunk EXPORT AutoChunk LIBRARY DESTINATION lib)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/${headers}
        DESTINATION include/autochunk)
install(
  EXPORT AutoChunk
  NAMESPACE AutoChunk::
  FILE AutoChunkConfig.cmake
  DESTINATION ${package})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/AutoChunkConfigVersion.cmake
        DESTINATION ${package})
