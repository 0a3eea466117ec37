add_subdirectory(Runtime)
if(AUTOCHUNK_BUILD_COMPILER)
  add_subdirectory(Compiler)
endif()
