if(AUTOCHUNK_BUILD_COMPILER)
  add_subdirectory(autochunk-opt)
endif()
