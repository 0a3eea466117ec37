//===- Storage.cpp - The elements of a model's tensors --------------------===//

#include "Storage.h"

#include "Refusal.h"
#include "onnx.pb.h"
#include "llvm/ADT/APFloat.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"

#include <cmath>

using namespace llvm;

// ONNX's data is little-endian, and is used as it is.
static_assert(endianness::native == endianness::little);

namespace autochunk::importer {

//===----------------------------------------------------------------------===//
// Element types
//===----------------------------------------------------------------------===//

namespace {
struct OnnxType {
  StringLiteral name;
  std::optional<DType> type = std::nullopt;
};
} // namespace

/// In the order of their codes, which go on past those of older schemas.
constexpr OnnxType kTypes[] = {{"undefined"},
                               {"float", DType::F32},
                               {"uint8", DType::U8},
                               {"int8", DType::I8},
                               {"uint16", DType::U16},
                               {"int16", DType::I16},
                               {"int32", DType::I32},
                               {"int64", DType::I64},
                               {"string"},
                               {"bool", DType::Bool},
                               {"float16", DType::F16},
                               {"double", DType::F64},
                               {"uint32", DType::U32},
                               {"uint64", DType::U64},
                               {"complex64"},
                               {"complex128"},
                               {"bfloat16", DType::BF16},
                               {"float8e4m3fn"},
                               {"float8e4m3fnuz"},
                               {"float8e5m2"},
                               {"float8e5m2fnuz"},
                               {"uint4"},
                               {"int4"},
                               {"float4e2m1"},
                               {"float8e8m0"},
                               {"uint2"},
                               {"int2"}};

DType fromOnnxType(int64_t code) {
  require(code > 0, "the element type is undefined");
  if (code >= std::ssize(kTypes))
    unsupported("element type {0}", code);
  const OnnxType &entry = kTypes[code];
  if (!entry.type)
    unsupported("element type {0}", entry.name);
  return *entry.type;
}

StringRef getName(DType type) {
  return find_if(kTypes, [&](OnnxType it) { return it.type == type; })->name;
}

std::pair<Number, Number> getLimits(DType type) {
  if (type == DType::Bool)
    return {0, 1};
  Number count = std::ldexp(Number{1}, 8 * static_cast<int>(byteWidth(type)));
  Number lowest = getKind(type) == rt::Kind::Unsigned ? 0 : -count / 2;
  return {lowest, lowest + count - 1};
}

static Number decode(DType type, uint64_t bits) {
  auto width = static_cast<unsigned>(8 * byteWidth(type));
  auto asFloat = [&](const fltSemantics &semantics) {
    return APFloat(semantics, APInt(width, bits)).convertToDouble();
  };
  switch (type) {
  case DType::F16:
    return asFloat(APFloat::IEEEhalf());
  case DType::BF16:
    return asFloat(APFloat::BFloat());
  case DType::F32:
    return asFloat(APFloat::IEEEsingle());
  case DType::F64:
    return asFloat(APFloat::IEEEdouble());
  default:
    return getKind(type) == rt::Kind::Unsigned
               ? Number(bits)
               : Number(SignExtend64(bits, width));
  }
}

std::vector<Number> toNumbers(const rt::TensorView &tensor) {
  DType type = tensor.type.getElement();
  std::vector<Number> numbers;
  for (int64_t at = 0; at < tensor.type.getBytes(); at += byteWidth(type)) {
    uint64_t bits = 0;
    std::memcpy(&bits, static_cast<const char *>(tensor.data) + at,
                byteWidth(type));
    numbers.push_back(decode(type, bits));
  }
  return numbers;
}

//===----------------------------------------------------------------------===//
// Reading
//===----------------------------------------------------------------------===//

rt::TensorView Storage::read(const onnx::TensorProto &tensor) {
  DType type = fromOnnxType(tensor.data_type());
  rt::Shape shape(tensor.dims().begin(), tensor.dims().end());
  uint64_t size = countElements(shape) * byteWidth(type);
  StringRef bytes = tensor.raw_data();
  if (tensor.data_location() == onnx::TensorProto::EXTERNAL)
    bytes = readExternal(tensor, size);
  else if (!tensor.has_raw_data())
    bytes = readFields(tensor, type);
  require(bytes.size() == size,
          "the tensor {0} has {1} bytes of data, but {2}{3} needs {4}",
          quote(tensor.name()), bytes.size(), getName(type), describe(shape),
          size);
  require(type != DType::Bool ||
              all_of(bytes.bytes(), [](uint8_t byte) { return byte <= 1; }),
          "the tensor {0} has a bool that is not 0 or 1", quote(tensor.name()));
  return {rt::TensorType(type, shape), bytes.begin()};
}

/// A narrow type lies in the low bytes of a wider field.
StringRef Storage::readFields(const onnx::TensorProto &tensor, DType type) {
  auto pack = [&](const auto &field) {
    size_t width = byteWidth(type), size = width * field.size();
    char *bytes = allocator.Allocate<char>(size);
    for (int i = 0; i < field.size(); ++i)
      std::memcpy(bytes + (i * width), &field[i], width);
    return StringRef(bytes, size);
  };
  switch (type) {
  case DType::F32:
    return pack(tensor.float_data());
  case DType::F64:
    return pack(tensor.double_data());
  case DType::I64:
    return pack(tensor.int64_data());
  case DType::U32:
  case DType::U64:
    return pack(tensor.uint64_data());
  default:
    return pack(tensor.int32_data());
  }
}

static bool isWithin(StringRef path, StringRef folder) {
  for (; !path.empty(); path = sys::path::parent_path(path))
    if (path == folder)
      return true;
  return false;
}

/// A model must not be able to copy just any file into its weights. Links are
/// followed, and must end in the model's folder or, as in a cache where the
/// model is itself a link, in the folder that it leads to.
std::string Storage::resolve(StringRef location) const {
  const char *outside = "the external data {0} lies outside the model's folder";
  require(!location.contains('\0') && !sys::path::is_absolute(location) &&
              !is_contained(split(location, '/'), ".."),
          outside, quote(location));
  SmallString<128> named(modelPath), folder, model, path;
  sys::path::remove_filename(named);
  std::error_code error =
      sys::fs::real_path(named.empty() ? "." : named.str(), folder);
  sys::path::append(named, location);
  if (!error)
    error = sys::fs::real_path(named, path);
  require(!error, "cannot open the external data {0}: {1}", quote(location),
          error.message());
  require(isWithin(path, folder) ||
              (!sys::fs::real_path(modelPath, model) &&
               sys::path::parent_path(model) == sys::path::parent_path(path)),
          outside, quote(location));
  require(sys::fs::is_regular_file(path), "the external data {0} is not a file",
          quote(location));
  return path.str().str();
}

StringRef Storage::readExternal(const onnx::TensorProto &tensor,
                                uint64_t size) {
  StringRef location;
  uint64_t offset = 0, length = size;
  for (const auto &entry : tensor.external_data()) {
    StringRef key = entry.key(), value = entry.value();
    if (key == "location")
      location = value;
    else if (key == "offset" || key == "length")
      require(!value.getAsInteger(10, key == "offset" ? offset : length),
              "the tensor {0} has the {1} {2}", quote(tensor.name()), key,
              quote(value));
  }

  std::unique_ptr<MemoryBuffer> &file = files[location];
  if (!file) {
    auto opened = MemoryBuffer::getFile(resolve(location), /*IsText=*/false,
                                        /*RequiresNullTerminator=*/false);
    require(static_cast<bool>(opened), "cannot read the external data {0}: {1}",
            quote(location), opened.getError().message());
    file = std::move(*opened);
  }
  StringRef all = file->getBuffer();
  require(
      offset <= all.size() && length <= all.size() - offset,
      "the external data {0} is truncated: it has {1} bytes, but the tensor "
      "{2} takes {3} from byte {4} on",
      quote(location), all.size(), quote(tensor.name()), length, offset);
  return all.substr(offset, length);
}

} // namespace autochunk::importer
