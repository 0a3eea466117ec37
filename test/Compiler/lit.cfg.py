import os
import shutil

import lit.formats

config = globals()["config"]
config.name = "AutoChunk"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs"]
config.environment["PATH"] = os.pathsep.join([*config.tool_folders, os.environ["PATH"]])
config.substitutions.append(("%examples", str(config.project / "examples")))
if shutil.which("nvcc"):
    config.available_features.add("nvcc")
