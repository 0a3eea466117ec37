autochunk_add_layer(
  AutoChunkAnalysis
  SOURCES Allocation.cpp Buffers.cpp CostModel.cpp Memory.cpp Slides.cpp
          Target.cpp Traffic.cpp VerifyAllocation.cpp VerifyTransfers.cpp
  LINKS AutoChunkGraph AutoChunkReport)
