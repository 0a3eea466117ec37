#include "autochunk/Analysis/Memory.h"

#include "autochunk/Analysis/CostModel.h"
#include "autochunk/Planning/Limit.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <set>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

MemoryEstimate::MemoryEstimate(const Buffers &buffers, const Target &target)
    : buffers(buffers), target(target) {
  // A buffer comes after the one that it overwrites, and hands its block back.
  ArrayRef<Buffer> all = buffers.getBuffers();
  for (unsigned number = all.size(); number-- > 0;) {
    const Buffer &buffer = all[number];
    if (auto weight = buffer.origin.getDefiningOp<WeightOp>();
        weight && weight.getHome() == Home::Kept)
      keptBytes += Target::getKeptBytes(bytesOf(weight));
    if (buffer.isExternal())
      continue;
    Lifetime own{bytesOf(buffer.origin), buffer.first, buffer.last};
    if (buffer.isSpill()) {
      hostBlockOfBuffer[number] = hostBlocks.size();
      hostBlocks.push_back(own);
      continue;
    }
    if (buffer.output) {
      own.bytes = buffer.isOnHost ? 0 : own.bytes;
      outputs.resize(std::max<size_t>(outputs.size(), *buffer.output + 1));
      outputs[*buffer.output] = own;
      outputOfBuffer[number] = *buffer.output;
    }
    if (auto output = outputOfBuffer.find(number);
        output != outputOfBuffer.end()) {
      unsigned index = output->second;
      outputs[index].first = buffer.first;
      if (buffer.overwrites)
        outputOfBuffer[*buffer.overwrites] = index;
      continue;
    }
    size_t block =
        blockOfBuffer.try_emplace(number, blocks.size()).first->second;
    if (block == blocks.size())
      blocks.push_back(own);
    blocks[block].first = buffer.first;
    if (buffer.overwrites)
      blockOfBuffer[*buffer.overwrites] = block;
  }

  for (Operation *step : buffers.getSteps())
    if (int64_t bytes = CostModel::getWorkspaceBytes(step, target)) {
      int position = buffers.getPosition(step);
      blockOfWorkspace[step] = blocks.size();
      blocks.push_back({bytes, position, position});
    }

  addGradients();
  findSlides();
  std::vector<Lifetime> everything = blocks;
  llvm::append_range(everything, outputs);
  liveBytes = autochunk::getLiveBytes(everything);
  liveBytes.resize(buffers.getEndPosition() + 1, 0);
  peakBytes = *llvm::max_element(liveBytes);
}

/// A gradient's memory is never scratch, so it counts from the start or not at
/// all.
void MemoryEstimate::addGradients() {
  Block &body = buffers.getBody();
  for (auto [number, output] : llvm::enumerate(outputs)) {
    Gradient gradient = getGradient(body, number);
    if (gradient != Gradient::None)
      output.first = 0;
    if (gradient == Gradient::OfWeight)
      weightGradientBytes += std::exchange(output.bytes, 0);
  }
  for (Value argument : body.getArguments())
    if (isGradientArgument(argument) && !originatesOnHost(argument))
      outputs.push_back({bytesOf(argument), 0, buffers.getEndPosition() - 1});
}

/// Pairs each result of loops with the dying input that it can overlap the
/// most.
void MemoryEstimate::findSlides() {
  ArrayRef<Buffer> all = buffers.getBuffers();
  // The last use and the number of each. Those that die soonest can slide.
  std::set<std::pair<int, unsigned>> earlier;
  for (unsigned result = 0; result < all.size(); ++result) {
    if (!blockOfBuffer.contains(result))
      continue;
    earlier.erase(earlier.begin(),
                  earlier.lower_bound({all[result].first + 1, 0}));
    std::optional<unsigned> best;
    Slide slide{blockOfBuffer.at(result), 0, 0};
    int64_t mostShared = 0;
    for (auto [last, input] : earlier) {
      if (!buffers.canSlide(result, input))
        break;
      size_t block = blockOfBuffer.at(input);
      if (blocks[block].last != last)
        continue;
      int64_t lead = buffers.getLead(result, input);
      int64_t shared =
          std::min(blocks[slide.result].bytes - lead, blocks[block].bytes);
      if (shared > mostShared || (shared == mostShared && input < best)) {
        mostShared = shared;
        best = input;
        slide = {slide.result, block, lead};
      }
    }
    if (best) {
      slides.push_back(slide);
      earlier.erase({all[*best].last, *best});
    }
    // What is uploaded had better be free to move, and to arrive early.
    if (!isa<TransferOp, ChannelOp>(all[result].origin.getDefiningOp()))
      earlier.emplace(all[result].last, result);
  }
}

int64_t MemoryEstimate::getLiveBytes(Operation *step) const {
  return liveBytes[buffers.getPosition(step)];
}

int64_t MemoryEstimate::charge(int64_t arenaBytes) const {
  int64_t bytes =
      target.getChargedBytes(arenaBytes) + target.getChargedBytes(keptBytes);
  for (const Lifetime &output : outputs)
    bytes += target.getChargedBytes(output.bytes);
  return bytes;
}

int64_t MemoryEstimate::getLeastChargedBytes() const {
  return charge(getLeastArenaBytes(blocks, outputs, slides));
}

int64_t MemoryEstimate::getOutputBytes() const {
  int64_t bytes = 0;
  for (const Lifetime &output : outputs)
    bytes += output.bytes;
  return bytes;
}

static std::string describe(Value value) {
  StringRef path = getModulePath(value.getLoc());
  std::string text;
  llvm::raw_string_ostream(text)
      << value.getDefiningOp()->getName() << (path.empty() ? "" : " in ")
      << path << ", " << value.getType();
  return text;
}

SmallVector<Value> MemoryEstimate::getAlive(Operation *step) const {
  int position = buffers.getPosition(step);
  SmallVector<Value> alive;
  for (const Buffer &buffer : buffers.getBuffers()) {
    bool isFree =
        buffer.isExternal() || buffer.isOnHost ||
        (buffer.overwrites && buffer.first == position) ||
        (buffer.output &&
         getGradient(buffers.getBody(), *buffer.output) == Gradient::OfWeight);
    if (!isFree && buffer.first <= position && position <= buffer.last)
      alive.push_back(buffer.origin);
  }
  llvm::stable_sort(alive,
                    [](Value a, Value b) { return bytesOf(a) > bytesOf(b); });
  return alive;
}

std::string MemoryEstimate::describePeak() const {
  constexpr size_t kMostListed = 5;
  auto atPeak =
      llvm::filter_to_vector(buffers.getSteps(), [&](Operation *step) {
        return getLiveBytes(step) == peakBytes;
      });
  std::string text;
  if (atPeak.empty())
    return text;
  llvm::raw_string_ostream os(text);
  for (Operation *step : ArrayRef(atPeak).take_front(kMostListed))
    os << "  at the peak: " << describe(step->getResult(0)) << '\n';

  SmallVector<Value> alive = getAlive(atPeak.front());
  for (Value value : ArrayRef(alive).take_front(kMostListed))
    os << "  alive there: " << formatBytes(bytesOf(value)) << " from "
       << describe(value) << '\n';
  if (auto found = blockOfWorkspace.find(atPeak.front());
      found != blockOfWorkspace.end())
    os << "  alive there: " << formatBytes(blocks[found->second].bytes)
       << " of workspace\n";
  return text;
}

void MemoryEstimate::printTimeline(raw_ostream &os) const {
  for (Operation *step : buffers.getSteps())
    os << llvm::formatv("{0,14}  {1}\n", getLiveBytes(step),
                        describe(step->getResult(0)));
  os << "peak: " << peakBytes << " bytes (" << formatBytes(peakBytes) << ")\n"
     << describePeak();

  auto isHigh = [&](Operation *step) {
    return 5 * getLiveBytes(step) >= 4 * peakBytes;
  };
  ArrayRef<Operation *> rest = buffers.getSteps();
  while (!(rest = rest.drop_until(isHigh)).empty()) {
    int64_t most = 0;
    SetVector<StringRef> modules;
    for (Operation *step : rest.take_while(isHigh)) {
      most = std::max(most, getLiveBytes(step));
      if (StringRef path = getModulePath(step->getLoc()); !path.empty())
        modules.insert(path);
    }
    os << "peak region of " << formatBytes(most) << ": "
       << llvm::join(modules, ", ") << '\n';
    rest = rest.drop_while(isHigh);
  }
}
