# Finds MLIR 22 and makes its targets link statically, so that the tools stand
# alone.

find_package(MLIR QUIET CONFIG HINTS /usr/lib/llvm-22/lib/cmake/mlir)
if(NOT MLIR_FOUND)
  message(FATAL_ERROR "Building AutoChunk needs MLIR 22. On Debian 12, `./dev "
                      "build` in a checkout installs it and all else; "
                      "elsewhere set MLIR_DIR, or install the wheel.")
endif()
if(NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(FATAL_ERROR "AutoChunk needs MLIR 22, but ${MLIR_DIR} holds "
                      "${LLVM_PACKAGE_VERSION}. Set MLIR_DIR.")
endif()
list(APPEND CMAKE_MODULE_PATH ${MLIR_CMAKE_DIR} ${LLVM_CMAKE_DIR})
include(TableGen)
include(AddLLVM)
include(AddMLIR)

# Debian's MLIR archives depend on the shared libLLVM and libMLIR. The parts
# that we use need only LLVM's support and remarks libraries.
foreach(target IN LISTS MLIR_EXPORTED_TARGETS)
  if(TARGET ${target})
    get_target_property(libraries ${target} INTERFACE_LINK_LIBRARIES)
    if(libraries)
      list(TRANSFORM libraries REPLACE "^LLVM$" "LLVMSupport")
      list(REMOVE_ITEM libraries MLIR)
      set_target_properties(${target} PROPERTIES INTERFACE_LINK_LIBRARIES
                                                 "${libraries}")
    endif()
  endif()
endforeach()
set_property(TARGET MLIRRemarkStreamer APPEND PROPERTY INTERFACE_LINK_LIBRARIES
                                                       LLVMRemarks)
