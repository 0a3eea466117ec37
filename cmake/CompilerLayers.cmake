# What every part of the compiler that uses MLIR is built with.
add_library(AutoChunkMLIR INTERFACE)
target_include_directories(
  AutoChunkMLIR INTERFACE ${PROJECT_SOURCE_DIR}/include
                          ${PROJECT_SOURCE_DIR}/dialects)
target_include_directories(
  AutoChunkMLIR SYSTEM
  INTERFACE ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS}
            ${PROJECT_BINARY_DIR}/dialects ${PROJECT_BINARY_DIR}/lib)
target_compile_definitions(AutoChunkMLIR
                           INTERFACE AUTOCHUNK_VERSION="${PROJECT_VERSION}")
target_link_libraries(AutoChunkMLIR INTERFACE MLIRIR)
target_link_options(AutoChunkMLIR INTERFACE LINKER:--gc-sections
                    LINKER:--as-needed)

# Adds one layer of the compiler as a static library.
function(autochunk_add_layer name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINKS;DEPENDS" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC AutoChunkMLIR ${ARG_LINKS})
  if(ARG_DEPENDS)
    add_dependencies(${name} ${ARG_DEPENDS})
  endif()
  # Reading MLIR's headers is most of the time that a file takes to compile.
  if(name STREQUAL AutoChunkGraph)
    target_precompile_headers(
      ${name} PRIVATE <Graph/Builder.h> <llvm/Support/FormatVariadic.h>
      <mlir/Dialect/Func/IR/FuncOps.h> <mlir/Dialect/SCF/IR/SCF.h>
      <mlir/Dialect/Tensor/IR/Tensor.h> <mlir/IR/PatternMatch.h>
      <mlir/Pass/Pass.h>)
  else()
    target_precompile_headers(${name} REUSE_FROM AutoChunkGraph)
  endif()
endfunction()

# Runs mlir-tblgen on `source` once for each OUTPUT:FLAG pair, as one target.
function(autochunk_tablegen target source)
  set(LLVM_TARGET_DEFINITIONS ${source})
  foreach(pair IN LISTS ARGN)
    string(REPLACE ":" ";" arguments ${pair})
    tablegen(MLIR ${arguments} EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS}
             ${PROJECT_SOURCE_DIR}/dialects)
  endforeach()
  add_public_tablegen_target(${target})
endfunction()
