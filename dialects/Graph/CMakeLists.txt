autochunk_tablegen(
  GraphBaseIncGen GraphBase.td GraphDialect.h.inc:-gen-dialect-decls
  GraphDialect.cpp.inc:-gen-dialect-defs GraphEnums.h.inc:-gen-enum-decls
  GraphEnums.cpp.inc:-gen-enum-defs)
autochunk_tablegen(
  GraphInterfacesIncGen GraphInterfaces.td
  GraphInterfaces.h.inc:-gen-op-interface-decls
  GraphInterfaces.cpp.inc:-gen-op-interface-defs)
autochunk_tablegen(GraphOpsIncGen GraphOps.td GraphOps.h.inc:-gen-op-decls
                   GraphOps.cpp.inc:-gen-op-defs Graph.md:-gen-dialect-doc)

autochunk_add_layer(
  AutoChunkGraph
  SOURCES Builder.cpp Decode.cpp Dialect.cpp ElementTypes.cpp Evaluator.cpp
          Layouts.cpp Library.cpp Phase.cpp Routed.cpp Rules.cpp
          SamplingAndNorms.cpp Text.cpp Transfers.cpp Verifiers.cpp
  DEPENDS GraphBaseIncGen GraphInterfacesIncGen GraphOpsIncGen
  LINKS AutoChunkPlanning MLIRAffineDialect MLIRArithDialect MLIRFuncDialect
        MLIRSCFDialect MLIRTensorDialect)
