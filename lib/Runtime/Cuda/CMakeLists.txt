find_path(
  AUTOCHUNK_CUDNN_INCLUDE_DIR cudnn_graph.h
  HINTS ENV CUDNN_ROOT ${AUTOCHUNK_NVCC}/../..
  PATH_SUFFIXES include)
find_library(
  AUTOCHUNK_CUDNN_LIBRARY
  NAMES cudnn libcudnn.so.9 NAMES_PER_DIR
  HINTS ${AUTOCHUNK_CUDNN_INCLUDE_DIR}/..
  PATH_SUFFIXES lib lib64)
if(NOT AUTOCHUNK_CUDNN_INCLUDE_DIR OR NOT AUTOCHUNK_CUDNN_LIBRARY)
  message(WARNING "cuDNN 9 was not found, so there will be no CUDA backend. "
                  "Set CUDNN_ROOT to the folder with its include/ and lib/.")
  return()
endif()

set(CMAKE_CUDA_COMPILER ${AUTOCHUNK_NVCC})
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
set(CMAKE_CUDA_ARCHITECTURES 80)
enable_language(CUDA)
# CMake 3.25.1 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
find_library(
  AUTOCHUNK_CUBLASLT_LIBRARY
  NAMES cublasLt libcublasLt.so.13 NAMES_PER_DIR
  HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} ${AUTOCHUNK_NVCC}/../..
  PATH_SUFFIXES lib lib64 REQUIRED)

autochunk_add_backend(
  cuda
  Attention.cpp
  Choices.cpp
  Conv.cpp
  Copies.cpp
  CudaBackend.cpp
  CudnnGraph.cpp
  Executor.cpp
  Fft.cpp
  FilterGradient.cpp
  Gemm.cpp
  Generated.cpp
  Graphs.cpp
  HostMemory.cpp
  Link.cpp
  Matmul.cpp
  Measure.cpp
  NormedConv.cpp
  Pins.cpp
  Solver.cpp
  Unplanned.cpp
  Windows.cpp
  Kernels/Decode.cu
  Kernels/Delay.cu
  Kernels/Depthwise.cu
  Kernels/Epilogue.cu
  Kernels/FilterGradient.cu
  Kernels/ImplicitGemm.cu
  Kernels/Lines.cu
  Kernels/ListMatrices.cu
  Kernels/Norms.cu
  Kernels/OnlineSoftmax.cu
  Kernels/Routed.cu
  Kernels/SlidingDepthwise.cu
  Kernels/StreamingAttention.cu)
target_include_directories(
  autochunk_cuda SYSTEM PRIVATE ${AUTOCHUNK_CUDNN_INCLUDE_DIR}
                                ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

# One pass to PTX serves every kind of machine code. That of sm_80 also runs on
# sm_86 and sm_89. For a GPU that has none, the driver compiles the PTX itself.
set(AUTOCHUNK_LATER_GPUS "" CACHE STRING
    "The GPUs after sm_90 that get machine code, such as sm_100;sm_120")
list(TRANSFORM AUTOCHUNK_LATER_GPUS PREPEND --generate-code=arch=compute_80,code=
     OUTPUT_VARIABLE later)
target_compile_options(
  autochunk_cuda
  PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_80,code=sm_90>
          "$<$<COMPILE_LANGUAGE:CUDA>:${later}>")

# The instructions of sm_90a exist on no other GPU, earlier or later.
add_library(AutoChunkHopperKernels OBJECT
  Kernels/AttentionGradient.cu Kernels/HopperAttention.cu
  Kernels/HopperAttentionGradient.cu Kernels/HopperGemm.cu
  Kernels/HopperPatches.cu Kernels/HopperRouted.cu Kernels/WideAttention.cu)
target_include_directories(AutoChunkHopperKernels
                           PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/lib)
target_compile_options(AutoChunkHopperKernels
                       PRIVATE --generate-code=arch=compute_90a,code=sm_90a)
set_target_properties(
  AutoChunkHopperKernels
  PROPERTIES CUDA_ARCHITECTURES OFF
             CUDA_VISIBILITY_PRESET hidden
             POSITION_INDEPENDENT_CODE ON)
# This one has other instructions for the other GPUs.
set_source_files_properties(
  Kernels/AttentionGradient.cu
  PROPERTIES COMPILE_OPTIONS
             "--generate-code=arch=compute_80,code=[compute_80,sm_80];${later}")
target_link_libraries(autochunk_cuda PRIVATE AutoChunkHopperKernels)

# cuDNN and cuBLASLt are named by soname, so a process that has loaded them, as
# PyTorch has, shares its copies. Otherwise the search tries NVIDIA's wheels
# beside our own, and then the copies that the build used. cuFFT is found in
# the same way, once a model needs it.
target_link_libraries(
  autochunk_cuda PRIVATE ${AUTOCHUNK_CUDNN_LIBRARY}
                         ${AUTOCHUNK_CUBLASLT_LIBRARY} ${CMAKE_DL_LIBS})
target_link_options(autochunk_cuda PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(
  autochunk_cuda
  PROPERTIES CUDA_RUNTIME_LIBRARY Static
             INSTALL_RPATH
             "$ORIGIN/../../../nvidia/cudnn/lib;$ORIGIN/../../../nvidia/cu13/lib"
             INSTALL_RPATH_USE_LINK_PATH ON)
