find_package(CLI11 REQUIRED)

add_executable(autochunk-run Bench.cpp Main.cpp Print.cpp Profile.cpp
                             Runner.cpp Tensors.cpp)
target_link_libraries(autochunk-run PRIVATE AutoChunkRuntimeCore CLI11::CLI11)
# Options are parsed once, and CLI11 is slow to optimise.
set_source_files_properties(Main.cpp PROPERTIES COMPILE_OPTIONS -O0)
add_dependencies(autochunk-run AutoChunkBackends)
install(TARGETS autochunk-run RUNTIME DESTINATION bin)
