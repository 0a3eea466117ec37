# A plan as text, as JSON and as a web page. It knows no MLIR.
add_library(AutoChunkReport STATIC Page.cpp Report.cpp)
target_link_libraries(AutoChunkReport PUBLIC AutoChunkPlanning)
