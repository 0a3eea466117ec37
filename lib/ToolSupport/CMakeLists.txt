autochunk_add_layer(
  AutoChunkToolSupport
  SOURCES Devices.cpp ToolFiles.cpp
  LINKS AutoChunkGraph AutoChunkRuntimeCore)
