# Debian's CMake package for oneDNN also demands OpenCL's and OpenMP's.
find_path(DNNL_INCLUDE_DIR dnnl.hpp)
find_library(DNNL_LIBRARY dnnl)
if(NOT DNNL_INCLUDE_DIR OR NOT DNNL_LIBRARY)
  message(FATAL_ERROR "The CPU backend needs oneDNN 2.6 or later; on Debian, "
                      "`apt install libdnnl-dev`.")
endif()
find_path(KISSFFT_INCLUDE_DIR kissfft/kissfft.hh REQUIRED)

autochunk_add_backend(
  cpu
  Attention.cpp
  AttentionGradient.cpp
  CpuBackend.cpp
  Decode.cpp
  DepthwiseConv.cpp
  DirectConv.cpp
  Epilogue.cpp
  Fft.cpp
  FilterGradient.cpp
  Lines.cpp
  Matmul.cpp
  Norms.cpp
  Parallel.cpp
  PatchConv.cpp
  Routed.cpp
  Tiles.cpp)
target_include_directories(autochunk_cpu SYSTEM PRIVATE ${DNNL_INCLUDE_DIR}
                                                        ${KISSFFT_INCLUDE_DIR})
target_compile_options(
  autochunk_cpu PRIVATE $<$<CONFIG:Release>:-O3> -fopenmp-simd -fno-math-errno
                        -fno-trapping-math)
# Activations that call the C library stay scalar.
set_source_files_properties(Epilogue.cpp PROPERTIES COMPILE_OPTIONS
                                                    -Wno-pass-failed)
set_source_files_properties(Fft.cpp PROPERTIES COMPILE_OPTIONS
                                               -fcx-limited-range)
target_link_libraries(autochunk_cpu PRIVATE ${DNNL_LIBRARY} :libgomp.so.1)
# oneDNN may be installed outside the system's folders, or be shipped alongside.
set_target_properties(autochunk_cpu PROPERTIES INSTALL_RPATH $ORIGIN
                                               INSTALL_RPATH_USE_LINK_PATH ON)
