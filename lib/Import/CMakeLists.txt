# Only ONNX's schema is used, compiled against protobuf's static lite runtime.
set(Protobuf_USE_STATIC_LIBS ON)
find_package(Protobuf REQUIRED)
find_path(ONNX_SCHEMA_DIR onnx.proto PATH_SUFFIXES onnx REQUIRED)

set(generated onnx.pb.cc onnx.pb.h Additions.pb.cc Additions.pb.h)
add_custom_command(
  OUTPUT ${generated}
  COMMAND protobuf::protoc --cpp_out=. -I${ONNX_SCHEMA_DIR}
          -I${CMAKE_CURRENT_SOURCE_DIR} onnx.proto Additions.proto
  DEPENDS ${ONNX_SCHEMA_DIR}/onnx.proto Additions.proto
  VERBATIM)

autochunk_add_layer(
  AutoChunkImport
  SOURCES Graph.cpp ImageOps.cpp Importer.cpp LayerOps.cpp MathOps.cpp Onnx.cpp
          Refusal.cpp SamplingOps.cpp ShapeOps.cpp SignalOps.cpp Storage.cpp
          Tensor.cpp ${generated}
  LINKS AutoChunkGraph AutoChunkRuntimeCore MLIRTranslateLib protobuf::libprotobuf-lite)
target_include_directories(AutoChunkImport SYSTEM
                           PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
