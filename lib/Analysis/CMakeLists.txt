autochunk_add_layer(
  AutoChunkAnalysis
  SOURCES Buffers.cpp CostModel.cpp Memory.cpp Slides.cpp Target.cpp
          VerifyAllocation.cpp
  LINKS AutoChunkGraph AutoChunkReport)
