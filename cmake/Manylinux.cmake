# Makes what Debian 12 builds run on any Linux with glibc 2.34 and the libraries
# of GCC 11. `./dev wheel` has auditwheel check that, and bundle oneDNN.

if(NOT TARGET autochunk_cuda)
  message(FATAL_ERROR "The wheel needs nvcc 13 and cuDNN 9. Set CUDA_HOME and "
                      "CUDNN_ROOT.")
endif()

# Conversions of half types came into the shared libgcc with GCC 12.
foreach(target autochunk_cpu autochunk-run)
  target_link_libraries(${target} PRIVATE -l:libgcc.a)
endforeach()

add_library(AutoChunkOlderLibraries OBJECT cmake/OlderLibraries.cpp)
foreach(tool compile opt translate)
  target_link_libraries(autochunk-${tool} PRIVATE AutoChunkOlderLibraries)
endforeach()

# The backends use the libraries that pip installs with PyTorch.
set_target_properties(autochunk_cpu autochunk_cuda
                      PROPERTIES INSTALL_RPATH_USE_LINK_PATH OFF)
set_target_properties(autochunk_cpu PROPERTIES INSTALL_RPATH
                                               $ORIGIN/../../../torch/lib)

foreach(package libcli11-dev libdnnl2 libkissfft-dev libmlir-22-dev libonnx-dev
                libprotobuf-dev llvm-22-dev nlohmann-json3-dev ocl-icd-libopencl1)
  file(REAL_PATH /usr/share/doc/${package}/copyright notice)
  install(FILES ${notice} DESTINATION share/licenses RENAME ${package})
endforeach()
