add_subdirectory(Graph)
