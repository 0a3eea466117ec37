//===- Machine.cpp - A machine description as JSON ------------------------===//

#include "autochunk/Runtime/Machine.h"

#include "Runtime/System/Json.h"

#include <cmath>

namespace autochunk::rt {

Machine Machine::parse(std::string_view json, Device device) {
  return readJson(json, [&](Json fields) {
    if (!fields.is_object())
      throw Error(AUTOCHUNK_INVALID_FILE,
                  "a machine description must be a JSON object");
    Machine machine = getDefault(device);
    forEachField(machine, [&](std::string_view name, double &value) {
      auto given = fields.find(name);
      if (given == fields.end())
        return;
      value = given->is_number() ? given->get<double>() : 0;
      if (!std::isnormal(value) || value < 0)
        throw Error(AUTOCHUNK_INVALID_FILE, "the machine's '", name,
                    "' must be a positive number");
      fields.erase(given);
    });
    if (!fields.empty())
      throw Error(AUTOCHUNK_INVALID_FILE, "a machine has no '",
                  fields.begin().key().substr(0, 80), "'; its fields are ",
                  kFieldNames);
    return machine;
  });
}

std::string Machine::print() const {
  nlohmann::ordered_json fields;
  forEachField(*this, [&](std::string_view name, double value) {
    fields[std::string(name)] = value;
  });
  return fields.dump(2) + '\n';
}

} // namespace autochunk::rt
