//===- Streamed.h - A schedule that streams, written by hand --------------===//

#ifndef AUTOCHUNK_TEST_RUNTIME_STREAMED_H
#define AUTOCHUNK_TEST_RUNTIME_STREAMED_H

#include "Fixture.h"
#include "Runtime/Model/Model.h"

namespace autochunk::test {

/// y = the running sums of x along its last dimension, with both on the host.
/// It takes `columns` of the middle dimension at a time, and spills each result
/// on its way. It has no kernels, so it runs on either target.
struct Streamed {
  enum : uint8_t { kX, kY, kSpill, kLanding, kTile, kSums, kOutbound, kWhole };
  enum : uint8_t { kUp, kDown };

  explicit Streamed(const Shape &shape = {3, 8, 5}, int64_t columns = 2) {
    TensorType whole(DType::I64, shape);
    Shape tile = {shape[0], columns, shape[2]};
    int64_t bytes = TensorType(DType::I64, tile).getBytes(),
            room = ceilDiv(bytes, 256) * 256;
    manifest.inputs = {{"x", whole, {0, 1, 2}, false, {}, /*isOnHost=*/true}};
    manifest.outputs = {{"y", whole, {0, 1, 2}, false, {}, /*isOnHost=*/true}};
    manifest.arenaBytes = std::max(4 * room, whole.getBytes());
    manifest.hostArenaBytes = whole.getBytes();
    manifest.stagingBytes = 64 * kMiB;
    schedule.buffers = {
        {"x", Space::Input, 0, 0, DType::I64, shape},
        {"y", Space::Output, 0, 0, DType::I64, shape},
        {"spill", Space::HostArena, 0, 0, DType::I64, shape},
        {"landing", Space::Arena, 0, 0, DType::I64, tile},
        {"tile", Space::Arena, 0, room, DType::I64, tile},
        {"sums", Space::Arena, 0, 2 * room, DType::I64, tile},
        {"outbound", Space::Arena, 0, 3 * room, DType::I64, tile},
        {"whole", Space::Arena, 0, 0, DType::I64, shape}};

    Affine offset;
    offset.factors = {columns * shape[2]};
    Shape sizes = {shape[0], columns * shape[2]},
          strides = {shape[1] * shape[2], 1}, all = {whole.getNumElements()};
    std::vector<Step> body = {
        {"", "upload",
         Transfer{{kX, offset}, {kLanding, 0}, sizes, strides, kUp, true}},
        {"", "wait", Wait{kUp}},
        {"", "copy", Copy{{kLanding, 0}, {kTile, 0}, bytes}},
        {"", "release", Release{kUp, kLanding}},
        {"", "scan",
         Call{ScanProblem{DType::I64, shape[0] * columns, shape[2], 1,
                          Combiner::Sum},
              {},
              {Address{kTile, 0}},
              {Address{kSums, 0}},
              {}}},
        {"", "wait", Wait{kDown}},
        {"", "copy", Copy{{kSums, 0}, {kOutbound, 0}, bytes}},
        {"", "download",
         Transfer{{kOutbound, 0}, {kSpill, offset}, sizes, strides, kDown}}};
    schedule.forward = {
        {"", "release", Release{kUp, kLanding}},
        {"", "loop", Loop{0, shape[1] / columns, body}},
        {"", "wait", Wait{kDown}},
        {"", "upload", Transfer{{kSpill, 0}, {kWhole, 0}, all, {1}, kUp}},
        {"", "wait", Wait{kUp}},
        {"", "download", Transfer{{kWhole, 0}, {kY, 0}, all, {1}, kDown}},
        {"", "wait", Wait{kDown}}};
  }

  std::vector<Step> &getBody() {
    return std::get<Loop>(schedule.forward[1].action).body;
  }

  /// It does not verify the schedule.
  Model open() const {
    return {manifest, [*this](Context &context, const Arguments &arguments) {
              walk(schedule, manifest, {}, context, arguments);
            }};
  }

  /// Whether `y` is the result for `x`.
  bool isRight(const int64_t *x, const int64_t *y) const {
    const TensorType &type = manifest.inputs[0].type;
    for (int64_t i = 0, sum = 0; i < type.getNumElements(); ++i) {
      sum = (i % type.getShape()[2] ? sum : 0) + x[i];
      if (y[i] != sum)
        return false;
    }
    return true;
  }

  Manifest manifest;
  Schedule schedule;
};

} // namespace autochunk::test

#endif // AUTOCHUNK_TEST_RUNTIME_STREAMED_H
